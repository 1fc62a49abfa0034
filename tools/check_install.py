"""Installs the package as a user would, with no extras, and runs the README's example and each order of imports.

It takes the newest supported Python on the PATH or under pyenv, or the one that is given as an argument.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IMPORT_ORDERS = ["keras, tfagents_lite", "tensorflow, tfagents_lite", "tfagents_lite, keras"]
"""The README's example imports only ours."""
SHORT_FIT = "tfagents_lite.PPO(rollout_steps=4, update_epochs=1, run_eagerly=True).fit('CartPole-v1', 4, verbose=0)"


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    on_path = shutil.which(f"python{version}")
    for python in filter(None, [on_path, *pyenv.glob(f"versions/{version}.*/bin/python")]):
        # pyenv puts a shim on the PATH for every version, and only those that it has selected run.
        if subprocess.run([python, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            return python
    return None


def newest_python():
    supported = re.findall(r"Python :: (3\.\d+)", (ROOT / "setup.cfg").read_text())
    found = {version: python for version in supported if (python := find_python(version))}
    if not found:
        sys.exit(f"None of Python {', '.join(supported)} is on the PATH or under pyenv.")
    newest = list(found)[-1]
    if len(found) == 1:
        print(f"Of Python {', '.join(supported)}, only {newest} is here, so no other is checked.")
    return found[newest]


def install(python, folder):
    """From a copy: in the project's folder, setuptools would also pack what an earlier build left there."""
    source = folder / "source"
    shutil.copytree(ROOT / "tfagents_lite", source / "tfagents_lite")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([folder / "venv/bin/python", "-m", "pip", "install", "--quiet", source], check=True)
    return folder / "venv/bin"


def main():
    python = sys.argv[1] if len(sys.argv) > 1 else newest_python()
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    programs = {"The README's example": example}
    programs |= {f"import {order}": f"import {order}\n{SHORT_FIT}" for order in IMPORT_ORDERS}
    with tempfile.TemporaryDirectory() as folder:
        print(f"Installing with {python}", flush=True)
        commands = install(python, Path(folder))
        subprocess.run([commands / "tfagents-lite", "--version"], check=True)
        for name, program in programs.items():
            # -I keeps the project's own folder off the path, whatever PYTHONPATH says.
            result = subprocess.run([commands / "python", "-I", "-c", program], cwd=folder, capture_output=True)
            if result.returncode:
                sys.exit(f"{name} failed:\n{result.stderr.decode(errors='replace')}")
            print(f"{name}: ok", flush=True)


if __name__ == "__main__":
    main()

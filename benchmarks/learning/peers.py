"""Other libraries, each in a virtual environment of its own."""

import json
import subprocess
import sys
from pathlib import Path


def run_peer(name, packages, script, *arguments):
    """Runs a script of this folder, and returns the JSON of its last line."""
    folder = Path(__file__).parents[2] / ".peers" / name
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-q", *packages], check=True)
        (folder / "installed").touch()
    command = [folder / "bin/python", Path(__file__).with_name(script), *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])

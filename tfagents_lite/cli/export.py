"""Write a saved agent's policy for deployment."""

import argparse
import filecmp
import tempfile
import warnings
from pathlib import Path

from tfagents_lite import atomic
from tfagents_lite.cli.options import add_compatible, add_run, agent_file, load_agent
from tfagents_lite.cli.run_folder import RunFolder
from tfagents_lite.serving.versions import single_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--out", metavar="PATH", help="the folder of versions, or the file for litert and onnx. Default: in the run"
    )
    parser.add_argument(
        "--format", choices=["saved_model", "litert", "onnx"], default="saved_model", help="default: %(default)s"
    )
    add_compatible(parser)
    parser.add_argument("--overwrite", action="store_true", help="keep no copy of a litert or onnx file in the way")


def run(options: argparse.Namespace) -> None:
    folder = RunFolder(agent_file(options.run).parent)
    out = options.out or (folder.export if options.format == "saved_model" else folder.path)
    atomic.check_local(out)
    how = {"format": options.format, "compatible": options.compatible}
    file = None if options.format == "saved_model" else single_file(Path(out), options.format)
    if file is None or options.overwrite or not file.is_file():
        print(load_agent(options.run).export(out, **how))
        return
    with tempfile.TemporaryDirectory() as place:
        new = Path(load_agent(options.run).export(place, **how))
        if not filecmp.cmp(new, file, shallow=False):
            kept = atomic.keep_aside(file)
            atomic.copy(new, file)
            warnings.warn(f"The earlier {file} is kept as {kept.name}. --overwrite keeps no copy.", stacklevel=1)
    print(file)

"""Serve an exported policy over TensorFlow Serving's REST and gRPC protocols."""

import argparse
import gc
import logging
import signal
import time
from contextlib import suppress

from tfagents_lite.cli.options import whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a folder of exported versions, or a run folder")
    parser.add_argument("--port", type=int, default=8501, metavar="P", help="the REST port (8501); 0 takes a free one")
    parser.add_argument(
        "--grpc-port", type=int, metavar="G", help="the gRPC port (8500, or a free one if it is in use)"
    )
    parser.add_argument("--name", help="the model's name in requests (the folder's name)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on; there is no authentication")
    parser.add_argument(
        "--versions", type=whole(), metavar="N", help="how many of the newest to serve (1; 2 of a policy with memory)"
    )


def run(options: argparse.Namespace) -> None:
    """Serves until Ctrl-C or SIGTERM, then lets the requests under way finish."""
    from tfagents_lite.serving.server import Server

    log = logging.getLogger("tfagents_lite.serving")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    gc.freeze()  # Otherwise each full collection walks all of TensorFlow's modules while requests wait.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = {name: getattr(options, name) for name in ("host", "port", "grpc_port", "versions")}
    with Server(options.directory, options.name, **settings) as server, suppress(KeyboardInterrupt):
        print(f"REST: {server.url}/v1/models/{server.name}\ngRPC: {server.grpc_url}", flush=True)
        while True:
            time.sleep(3600)

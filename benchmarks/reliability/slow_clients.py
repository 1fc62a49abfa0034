"""Times requests to `tfagents-lite serve` on loopback, with and without uploads that have stalled.

The two conditions take turns, so that each gets the same share of any disturbance.
"""

import argparse
import gzip
import http.client
import itertools
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing

import numpy as np
from gymnasium.spaces import Box, Discrete

import tfagents_lite as rl
from tfagents_lite.core.env_spaces import EnvSpaces

PREDICT = "/v1/models/bench:predict"
ROW = [0.01, -0.2, 0.03, 0.4]
SMALL, LARGE = (json.dumps({"inputs": [ROW] * rows}).encode() for rows in (1, 1000))
STALLED = [
    (LARGE[:1], {"Content-Length": 20_000}),
    (LARGE[:-1], {"Content-Length": len(LARGE)}),
    (b"1\r\n{\r\n", {"Transfer-Encoding": "chunked"}),
    (gzip.compress(LARGE)[:20], {"Content-Length": 20_000, "Content-Encoding": "gzip"}),
]
ROUNDS, CALLS = 10, 40


def post(connection, body):
    connection.request("POST", PREDICT, body)
    response = connection.getresponse()
    assert response.status == 200 and response.read()


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(address, grpc_url, count):
    """`{kind of request: (seconds as usual, seconds beside stalled uploads)}`."""
    with closing(http.client.HTTPConnection(address, timeout=10)) as rest, rl.serving.Client(grpc_url, "bench") as rpc:
        calls = {
            "REST, 1 row": lambda: post(rest, SMALL),
            "REST, 1,000 rows": lambda: post(rest, LARGE),
            "REST, 1,000 rows, chunked": lambda: post(rest, iter([LARGE])),
            "gRPC, 1 row": lambda: rpc(ROW),
        }
        seconds = {label: ([], []) for label in calls}
        for stalls in [False, True] * ROUNDS:
            with ExitStack() as uploads:
                for start, headers in itertools.islice(itertools.cycle(STALLED), count * stalls):
                    connection = uploads.enter_context(closing(http.client.HTTPConnection(address)))
                    connection.request("POST", PREDICT, start, headers)
                time.sleep(0.2)
                for label, call in calls.items():
                    seconds[label][stalls].extend(timed(call) for _ in range(CALLS))
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uploads", type=int, default=64)
    count = parser.parse_args().uploads
    agent = rl.PPO(seed=0)
    agent.build_from_config(EnvSpaces(Box(-np.inf, np.inf, (4,)), Discrete(2)).to_json())
    with tempfile.TemporaryDirectory() as folder:
        agent.export(folder)
        options = ["--name", "bench", "--port", "0", "--grpc-port", "0"]
        command = [sys.executable, "-m", "tfagents_lite", "serve", folder, *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                rest_url, grpc_url = (server.stdout.readline().split()[1] for _ in range(2))
                seconds = measure(rest_url.split("/")[2], grpc_url, count)
            finally:
                server.terminate()
    print(f"| Request | Usual median | With {count} stalled | Ratio |\n|---|---|---|---|")
    medians = {label: np.median(pair, axis=1) * 1e3 for label, pair in seconds.items()}
    for label, (usual, stalled) in medians.items():
        print(f"| {label} | {usual:.2f} ms | {stalled:.2f} ms | {stalled / usual:.2f} |")
    return int(any(stalled >= 2 * usual for usual, stalled in medians.values()))


if __name__ == "__main__":
    sys.exit(main())

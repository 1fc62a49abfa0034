"""The embedded server on loopback: one client's latency, then eight clients through five version changes.

The server is `tfagents-lite serve` in a process of its own. The policy is PPO's default for CartPole. Each
version numbers its actions differently, so that a reply shows which version gave it.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from gymnasium.spaces import Box, Discrete

import tfagents_lite as rl
from tfagents_lite.core.env_spaces import EnvSpaces

CLIENTS, CHANGES = 8, 5
OBSERVATION = np.float32([0.01, -0.2, 0.03, 0.4])


def export_versions(folder):
    paths = []
    for number in range(1, CHANGES + 2):
        agent = rl.PPO(seed=number)
        agent.build_from_config(EnvSpaces(Box(-np.inf, np.inf, (4,)), Discrete(2, start=2 * number)).to_json())
        paths.append(Path(agent.export(folder)))
    return paths


def timed(call, count):
    seconds = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def report(label, seconds, note=""):
    p50, p99 = np.percentile(seconds, [50, 99]) * 1e6
    print(f"{label:<28} p50 {p50:>7,.0f} us   p99 {p99:>7,.0f} us   {note}")


def one_client(version, urls):
    import grpc
    import tensorflow as tf
    from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest
    from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub

    model, tensor = tf.saved_model.load(version), tf.constant(OBSERVATION[None])
    signature = model.signatures["serving_default"]
    with (
        rl.serving.Client(urls["REST"], "bench") as rest,
        rl.serving.Client(urls["gRPC"], "bench") as rpc,
        grpc.insecure_channel(urls["gRPC"].removeprefix("grpc://"), [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        stub, status = ModelServiceStub(channel), GetModelStatusRequest(model_spec={"name": "bench"})
        calls = {
            "bare signature call": lambda: signature(observation=tensor),
            "one client, REST": lambda: rest(OBSERVATION),
            "one client, gRPC": lambda: rpc(OBSERVATION),
            "gRPC status, no model run": lambda: stub.GetModelStatus(status),
        }
        seconds = {label: [] for label in calls}
        for _ in range(10):  # Taking turns gives each the same share of any disturbance.
            for label, call in calls.items():
                seconds[label] += timed(call, 220)[20:]
    bare = np.median(seconds["bare signature call"])
    for label, times in seconds.items():
        report(label, times, f"{np.median(times) / bare:.2f}x")


def under_load(later_versions, base, urls, server, requests):
    tickets, replies, failures = itertools.count(), [], []

    def ask(protocol):
        with rl.serving.Client(urls[protocol], "bench") as client:
            while next(tickets) < requests:
                start = time.perf_counter()
                try:
                    version = client(OBSERVATION) // 2
                except (ValueError, ConnectionError) as error:
                    failures.append(error)
                else:
                    replies.append((protocol, version, time.perf_counter() - start))

    memory, start = [], time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        asking = [pool.submit(ask, protocol) for protocol in CLIENTS // 2 * list(urls)]

        def wait_for(count, version):
            while not all(x.done() for x in asking) and (len(replies) < count or replies[-1][1] < version):
                time.sleep(0.01)

        for change, path in enumerate(later_versions, 1):
            wait_for(change * requests // (CHANGES + 2), change)
            memory.append(server.memory_info().rss)
            path.rename(base / path.name)
        for future in asking:
            future.result()
    elapsed = time.perf_counter() - start
    memory.append(server.memory_info().rss)

    for protocol in urls:
        report(f"{CLIENTS} clients, {protocol} half", [seconds for kind, _, seconds in replies if kind == protocol])
    versions = sorted({int(version) for _, version, _ in replies})
    print(f"{len(replies):,} replies from versions {versions}, {len(failures)} failures")
    print(f"{requests / elapsed:,.0f} a second; slowest reply: {max(seconds for *_, seconds in replies) * 1e3:.0f} ms")
    print("server memory under each version, MiB:", *(f"{size / 2**20:.0f}" for size in memory))
    return not failures and len(versions) == CHANGES + 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    requests = parser.parse_args().requests
    with tempfile.TemporaryDirectory() as folder:
        first, *later = export_versions(Path(folder, "waiting"))
        (base := Path(folder, "bench")).mkdir()
        first = first.rename(base / first.name)
        command = [sys.executable, "-m", "tfagents_lite", "serve", base, "--port", "0", "--grpc-port", "0"]
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                rest, rpc = (server.stdout.readline().split()[1] for _ in range(2))
                urls = {"REST": rest.removesuffix("/v1/models/bench"), "gRPC": rpc}
                one_client(first, urls)
                return 0 if under_load(later, base, urls, server, requests) else 1
            finally:
                server.terminate()


if __name__ == "__main__":
    sys.exit(main())

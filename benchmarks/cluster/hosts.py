"""Ray on a head and two nodes: the speed-up, the cost of delay, `compare`, a node cut off, and a node killed.

It needs Linux, root and iproute2, and removes all that it sets up. Name some of `PARTS` to run only those.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from network import Host, Switch

PROJECT = Path(__file__).with_name("project")
PORT, UPDATES_IN_A_ROUND = 6379, 40


class Cluster:
    """The head runs the script and offers no CPU. Each node offers two, and cannot see the script's folder."""

    def __init__(self, cleanup):
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.head, *self.nodes = hosts = [Host(number, cleanup) for number in (1, 2, 3)]
        self.switch = Switch(hosts, cleanup)
        address, sessions = f"{self.head.address}:{PORT}", folder / "ray"
        self.variables = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": address}
        self.variables["RAY_worker_niceness"] = "0"  # Or workers all but stop while other programs are busy.
        sessions.mkdir()
        for host in hosts:
            command = [sys.executable, Path(__file__).with_name("start_ray.py"), "start", "--disable-usage-stats"]
            command += [f"--node-ip-address={host.address}", "--object-store-memory=200000000"]
            command += ["--num-gpus=0", '--resources={"TPU": 0}']  # Or Ray would ask a cloud for them.
            if host is self.head:
                command += ["--head", f"--port={PORT}", "--num-cpus=0", "--include-dashboard=false"]
                command += [f"--temp-dir={sessions}"]
            else:
                command += [f"--address={address}", "--num-cpus=2"]
            (own := folder / host.name).mkdir()
            hidden = [] if host is self.head else [PROJECT, sessions]
            if host.start(command, hidden, cwd=own, env=self.variables, stdout=subprocess.DEVNULL).wait():
                raise RuntimeError(f"Ray did not start on {host.name}.")

    def run(self, *arguments, fault=None):
        """What the user's script reports. `fault` is called while it trains, half a round after the second report."""
        command, reports = [sys.executable, "train.py", *map(str, arguments)], []
        with self.head.start(command, cwd=PROJECT, env=self.variables, stdout=subprocess.PIPE) as script:
            for line in (x for x in script.stdout if x.startswith(b"{")):  # Ray prints too.
                reports.append(json.loads(line))
                if fault and len(reports) == 2:
                    threading.Timer(0.7, fault).start()
        assert script.returncode == 0
        return reports

    def rate(self, workers):
        """Steps a second, and the script's CPU seconds for a round, in the median epoch."""
        reports = self.run("fit", workers, 12 if workers == 1 else 24)[1:-1]
        return 2048 / statistics.median(gaps(reports, "time")), statistics.median(gaps(reports, "cpu")) / 2


def gaps(reports, key):
    return [later[key] - earlier[key] for earlier, later in itertools.pairwise(reports)]


def speed(cluster):
    alone = None
    for workers, delay in [(1, 0), (4, 0), (4, 0.02)]:
        cluster.switch.delay = delay
        rate, cpu = cluster.rate(workers)
        alone = alone or rate
        print(
            f"{workers} workers, {1000 * delay:.0f} ms each way: {rate:.0f} steps/s, {rate / alone:.2f}x. "
            f"A round takes {1024e3 / rate:.0f} ms, and {1000 * cpu:.0f} ms of the script's CPU."
        )
    cluster.switch.delay = 0


def compare(cluster):
    (report,) = cluster.run("compare")
    assert {node.name for node in cluster.nodes} <= set(report["hosts"])
    print(f"compare trained on both nodes, and scored {report['returns']}.")


def survive(cluster, what, fault):
    reports = cluster.run("fit", 4, 20, fault=fault)
    assert {node.name for node in cluster.nodes} <= set(reports[-1]["hosts"])
    assert [(x["steps"], x["updates"]) for x in reports] == [
        (1024 * rounds, UPDATES_IN_A_ROUND * rounds) for rounds in range(2, 21, 2)
    ]
    seconds = gaps(reports, "time")
    print(
        f"{what}: all 20 rounds were learnt once, and the return went from {reports[1]['score']:.0f} to "
        f"{reports[-1]['score']:.0f}. Training paused for {max(seconds) - statistics.median(seconds):.0f} s."
    )


def cut(cluster):
    def unplug():
        cluster.nodes[0].is_cut_off = True
        time.sleep(30)
        cluster.nodes[0].is_cut_off = False

    survive(cluster, "A node cut off for 30 s", unplug)


def kill(cluster):
    survive(cluster, "A node killed", cluster.nodes[1].kill)


PARTS = {part.__name__: part for part in (speed, compare, cut, kill)}

if __name__ == "__main__":
    with ExitStack() as cleanup:
        cluster = Cluster(cleanup)
        for name in sys.argv[1:] or PARTS:
            PARTS[name](cluster)
            sys.stdout.flush()

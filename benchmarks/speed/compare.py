"""Times tfagents_lite beside Stable-Baselines3, SBX and Rejax. Run it on an idle machine.

Each peer is installed in a virtual environment of its own, and runs in a process of its own. The processes
take turns, so that a machine whose speed drifts treats them alike.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import zoo

HERE = Path(__file__).parent
PACKAGES = {
    "sb3": [
        "torch==2.13.0",
        "stable-baselines3==2.9.2",
        "ale-py",
        "opencv-python-headless",
        "box2d",
        "gymnasium[mujoco]",
        "pygame-ce",
    ],
    "sbx": ["torch==2.13.0", "sbx-rl==0.28.0"],
    "rejax": ["rejax==0.1.3", "gymnax<1"],
}
SCRIPTS = {"ours": "run_ours.py", "sb3": "run_baselines.py", "sbx": "run_baselines.py", "rejax": "run_rejax.py"}
LIMITS = {"env": "run_ours.py", "peak": "peak.py"}
# The work, and the command of each library that does it. "env" is the env with no agent, and "peak" the processor's
# limit. Ours groups 16 updates on a host env and the peers do not, so each side is also timed the other's way.
ROWS = {
    "PPO, Gymnasium CartPole": {"ours": "ppo", "sb3": "ppo", "sbx": "ppo", "env": "cartpole-alone 8"},
    "PPO, in-graph, 8 envs": {"ours": "ppo-in-graph 8", "sb3": "ppo", "rejax": "ppo-in-graph 8", "peak": "ppo"},
    "PPO, in-graph, 64 envs": {"ours": "ppo-in-graph 64", "rejax": "ppo-in-graph 64", "peak": "ppo"},
    "DQN, Gymnasium CartPole": {
        "ours": "dqn",
        "sb3": "dqn",
        "sbx": "dqn",
        "ours, ungrouped": "dqn 4",
        "sb3, grouped": "dqn 16",
        "sbx, grouped": "dqn 16",
        "env": "cartpole-alone 1",
    },
    "DQN, in-graph": {"ours": "dqn-in-graph", "sb3": "dqn", "sbx": "dqn", "peak": "dqn"},
    "SAC, Gymnasium Pendulum": {
        "ours": "sac",
        "sb3": "sac",
        "sbx": "sac",
        "ours, ungrouped": "sac 1",
        "ours, bfloat16": "sac-bfloat16",
        "sbx, grouped": "sac 16",
        "env": "pendulum-alone",
        "peak": "sac",
    },
    "PPO, Atari Pong": {
        "ours": "atari",
        "ours, bfloat16": "atari-bfloat16",
        "sb3": "atari",
        "env": "pong-alone",
        "peak": "atari",
    },
    "Seconds to a CartPole score of 475": dict.fromkeys(SCRIPTS, "solve"),
    **{
        f"Seconds to the Zoo's score, {task.agent} on {task.env}": dict.fromkeys(["ours", "sb3"], name)
        for name, task in zoo.TASKS.items()
    },
}
TURNS = 5
# Not `devices.emulates_bfloat16`: a child's peak memory starts from its parent's, so TensorFlow stays out of here.
LACKS_BFLOAT16 = Path("/proc/cpuinfo").exists() and "bf16" not in Path("/proc/cpuinfo").read_text()
OTHER = "ours, the other checkout"


def python_of(library, peers):
    if library in ("ours", *LIMITS):
        return sys.executable
    folder = peers / library
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", *PACKAGES[library]], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


class Contestant:
    """One library on one kind of work. `figures` holds the latest of each that it reported."""

    def __init__(self, name, peers, threads, checkout=None):
        self.name, self.library, self.threads = name, name.partition(",")[0], threads
        self.python = python_of(self.library, peers)
        self.values, self.figures, self.checkout = [], {}, checkout

    def launch(self, command):
        arguments = [self.python, HERE / (SCRIPTS | LIMITS)[self.library], *command.split()]
        variables = {"LIBRARY": "sbx" if self.library == "sbx" else "stable_baselines3"}
        variables |= {"LAUNCHED_AT": str(time.time())} | (
            {"OMP_NUM_THREADS": str(self.threads)} if self.threads else {}
        )
        variables |= {"TFAGENTS_LITE_CACHE": ""}  # An older checkout would keep its programs between launches.
        variables |= {"PYTHONPATH": str(self.checkout)} if self.checkout else {}
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        self.process = subprocess.Popen(arguments, env=os.environ | variables, text=True, **pipes)
        self._read()

    def take_turn(self):
        print(file=self.process.stdin, flush=True)
        self._read()

    def finish(self):
        self.process.communicate()
        self.errors.close()

    def _read(self):
        line = next((line for line in self.process.stdout if line.startswith("{")), None)
        if line is None:
            self.errors.seek(0)
            sys.exit(f"{self.library} failed:\n{self.errors.read()}")
        self.figures |= json.loads(line)
        if "value" in self.figures:
            self.values.append(self.figures.pop("value"))


def is_race(commands):
    return commands["ours"] in ("solve", *zoo.TASKS)


def measure(commands, peers, checkout, seeds):
    """Each library's contestant, at its better number of threads."""
    solves, is_long = is_race(commands), commands["ours"] in zoo.TASKS
    # In the long races SB3 has only PyTorch's own number of threads.
    contestants = [
        Contestant(name, peers, threads, checkout if name == OTHER else None)
        for name in commands
        for threads in (sorted({1, os.cpu_count()}) if name.startswith("sb3") and not is_long else [None])
    ]
    if solves:
        for seed, contestant in itertools.product(range(seeds if is_long else TURNS), contestants):
            contestant.launch(f"{commands[contestant.name]} {seed}")
            contestant.finish()
            if is_long:  # So that a run that is stopped has something to show.
                run = "{spent:.1f} s, with a best score of {best_score:,.0f}".format(**contestant.figures)
                print(f"{contestant.name}, seed {seed}: {run}", file=sys.stderr)
    else:
        for contestant in contestants:
            contestant.launch(commands[contestant.name])
        for contestant in contestants * TURNS:
            contestant.take_turn()
        for contestant in contestants:
            contestant.finish()
    ranked = sorted(contestants, key=lambda x: statistics.median(x.values), reverse=not solves)
    return [next(x for x in ranked if x.name == name) for name in commands]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="run the rows whose name holds one of these")
    parser.add_argument("--peers", type=Path, default=HERE.parents[1] / ".peers", help="where to install the peers")
    parser.add_argument("--beside", type=Path, help="another checkout of this project, to time in place of the peers")
    parser.add_argument("--seeds", type=int, default=3, help="how many each race to the Zoo's score has")
    options = parser.parse_args()
    print("| Work | Library | Median (range) | Ours is faster by | Start-up, s | First call, s | Peak MB |")
    print("|---|---|---|---|---|---|---|")
    for work, commands in ROWS.items():
        if not any(word in work for word in options.only):
            continue
        if LACKS_BFLOAT16:  # Pong would take hours.
            commands = {name: command for name, command in commands.items() if "bfloat16" not in name}
        if options.beside:
            commands = dict.fromkeys(["ours", OTHER], commands["ours"])
        results, solves = measure(commands, options.peers, options.beside, options.seeds), is_race(commands)
        for result in results:
            values, figures = result.values, result.figures
            ours, theirs = statistics.median(results[0].values), statistics.median(values)
            ratio = theirs / ours if solves else ours / theirs
            middle, low, high = (f"{f(values):,.{int(solves)}f}" for f in (statistics.median, min, max))
            name = f"{result.name}, {result.threads} threads" if result.threads else result.name
            times = [f"{figures[key]:.1f}" if key in figures else "" for key in ("start_up", "first_call")]
            cells = [work, name, f"{middle} ({low} to {high})", f"{ratio:.2f}x", *times, f"{figures['peak_mb']:,.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

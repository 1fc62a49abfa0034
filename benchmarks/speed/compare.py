"""Times tfagents_lite beside Stable-Baselines3, SBX and Rejax. Run it on an idle machine.

Each peer is installed in a virtual environment of its own, and each measurement is a process of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
PACKAGES = {
    "sb3": ["torch==2.13.0", "stable-baselines3==2.9.2", "ale-py", "opencv-python-headless"],
    "sbx": ["torch==2.13.0", "sbx-rl==0.28.0"],
    "rejax": ["rejax==0.1.3", "gymnax<1"],
}
SCRIPTS = {"ours": "run_ours.py", "sb3": "run_baselines.py", "sbx": "run_baselines.py", "rejax": "run_rejax.py"}
# The work, and the command of each library that does it. "env" is the env with no agent.
ROWS = {
    "PPO, Gymnasium CartPole": {"ours": "ppo", "sb3": "ppo", "sbx": "ppo", "env": "cartpole-alone 8"},
    "PPO, in-graph, 8 envs": {"ours": "ppo-in-graph 8", "sb3": "ppo", "rejax": "ppo-in-graph 8"},
    "PPO, in-graph, 64 envs": {"ours": "ppo-in-graph 64", "rejax": "ppo-in-graph 64"},
    "DQN, Gymnasium CartPole": {"ours": "dqn", "sb3": "dqn", "sbx": "dqn", "env": "cartpole-alone 1"},
    "DQN, in-graph": {"ours": "dqn-in-graph", "sb3": "dqn", "sbx": "dqn"},
    "SAC, Gymnasium Pendulum": {"ours": "sac", "sb3": "sac", "sbx": "sac", "env": "pendulum-alone"},
    "PPO, Atari Pong": {"ours": "atari", "sb3": "atari", "env": "pong-alone"},
    "Seconds to a CartPole score of 475": dict.fromkeys(SCRIPTS, "solve"),
}


class Bench:
    def __init__(self, peers):
        self.peers, self.results = peers, {}

    def python(self, library):
        if library == "ours":
            return sys.executable
        folder = self.peers / library
        if not (folder / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", *PACKAGES[library]], check=True)
            (folder / "installed").touch()
        return folder / "bin/python"

    def launch(self, library, command, threads=None):
        arguments = [self.python(library), HERE / SCRIPTS[library], *command.split()]
        variables = {"LIBRARY": "sbx" if library == "sbx" else "stable_baselines3", "LAUNCHED_AT": str(time.time())}
        variables |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
        done = subprocess.run(arguments, env=os.environ | variables, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{library} failed on {command}:\n{done.stderr}")
        return json.loads(done.stdout.splitlines()[-1])

    def measure(self, library, command):
        library = "ours" if library == "env" else library
        if (library, command) not in self.results:
            if command == "solve":
                threads = self.measure("sb3", "ppo")["threads"] if library == "sb3" else None
                runs = [self.launch(library, f"solve {seed}", threads) for seed in range(3)]
                result = runs[0] | {"values": [run["values"][0] for run in runs]}
            else:
                counts = sorted({1, os.cpu_count()}) if library == "sb3" else [None]
                runs = [self.launch(library, command, threads) | {"threads": threads} for threads in counts]
                result = max(runs, key=lambda run: statistics.median(run["values"]))
            self.results[library, command] = result
        return self.results[library, command]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="run the rows whose name holds one of these")
    parser.add_argument("--peers", type=Path, default=HERE.parents[1] / ".peers", help="where to install the peers")
    options = parser.parse_args()
    bench = Bench(options.peers)
    print("| Work | Library | Median (range) | Ours is faster by | Start-up, s | First call, s | Peak MB |")
    print("|---|---|---|---|---|---|---|")
    for work, commands in ROWS.items():
        for library, command in commands.items() if any(word in work for word in options.only) else []:
            result, ours = bench.measure(library, command), bench.measure("ours", commands["ours"])
            values, timed = result["values"], command == "solve"
            ratio = (statistics.median(ours["values"]) / statistics.median(values)) ** (-1 if timed else 1)
            middle, low, high = (f"{f(values):,.{int(timed)}f}" for f in (statistics.median, min, max))
            name = f"{library}, {result['threads']} threads" if result.get("threads") else library
            times = [f"{result[key]:.1f}" if key in result else "" for key in ("start_up", "first_call")]
            cells = [work, name, f"{middle} ({low} to {high})", f"{ratio:.2f}x", *times, f"{result['peak_mb']:,.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Stops `tfagents-lite train` with real signals at random moments, resumes it, and checks the run folder each time.

Each process is forked from one that has only imported TensorFlow, which saves that import. Epochs are short,
so that many signals land in a checkpoint.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import tfagents_lite as rl
from tfagents_lite import cli
from tfagents_lite.cli.run_folder import read_log

EPOCH = 1024
FORK = multiprocessing.get_context("fork")
UPDATES = {"ppo": lambda steps: steps // EPOCH * 4, "dqn": lambda steps: steps // 16}
ARGUMENTS = {
    "ppo": "rollout_steps=128 batch_size=256 update_epochs=1",
    "dqn": "warmup_steps=512 train_every=16 gradient_steps=1 replay_capacity=50000",
}


def train(agent, run, steps):
    words = f"train {agent} CartPole-v1 --no-recipe --resume --seed 0 --num-envs 8 --set {ARGUMENTS[agent]}".split()
    with open(os.devnull, "w") as nowhere:
        sys.stdout = sys.stderr = nowhere
        sys.exit(cli.main([*words, "--out", str(run), "--steps", str(steps), "--epochs", str(steps // EPOCH)]))


def inspect(run):
    if (run / "best.keras").exists():
        rl.load(run / "best.keras")
    agent = rl.load(run / "agent.keras")
    assert all(np.isfinite(weight).all() for weight in agent.get_weights())
    return agent.env_steps, int(agent.optimizer.iterations)


def rows(run):
    return (run / "log.csv").read_text().splitlines()[1:] if (run / "log.csv").exists() else []


def check(agent, run, kept):
    """Returns the checkpoint's step, and the log's rows up to it. `kept` is those rows at the last check."""
    if not (run / "agent.keras").exists():
        assert not kept
        return 0, []
    with ProcessPoolExecutor(1, FORK) as pool:
        steps, updates = pool.submit(inspect, run).result()
    log = read_log(run / "log.csv")
    logged = [row["env_steps"] for row in log]
    assert [row["epoch"] for row in log] == list(range(len(log)))
    assert all(0 < gap < 2 * EPOCH for gap in np.diff([0, *logged])), "a gap or a repeated row"
    assert steps in logged[-2:], "the log and the checkpoint disagree"
    # A lost optimiser would start its count again, and a lost replay would repeat the warm-up's 32 idle rounds.
    assert 0 <= UPDATES[agent](steps) - updates <= 40, f"{updates} updates in {steps} steps"
    saved = rows(run)[: logged.index(steps) + 1]
    assert saved[: len(kept)] == kept, "a saved row was lost"
    return steps, saved


def kill_once(agent, run, number, chance):
    """Returns when the signal was sent, and how many seconds the process took to exit."""
    before, process = len(rows(run)), FORK.Process(target=train, args=(agent, run, 100_000 * EPOCH))
    process.start()
    try:
        starting = chance.random() < 0.25
        while not starting and len(rows(run)) <= before:
            assert process.is_alive()
            time.sleep(0.02)
        time.sleep(chance.uniform(0.2, 6 if starting else 2))
        moment = "training" if len(rows(run)) > before else "start-up"
        moment = "a write" if any(run.glob(".saving-*")) else moment
        sent = time.monotonic()
        os.kill(process.pid, number)
        process.join(60)
        assert process.exitcode in (-number, 128 + number), process.exitcode
        return moment, time.monotonic() - sent
    finally:
        process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10, help="for each of PPO and DQN")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    assert rl.PPO and rl.DQN  # Imports TensorFlow.
    print("| Agent | Signal | During | Seconds to exit | Checkpoint at step |\n|---|---|---|---|---|", flush=True)
    for agent in ARGUMENTS:
        with tempfile.TemporaryDirectory() as folder:
            run, steps, kept = Path(folder, "run"), 0, []
            for count in range(options.kills):
                number = [signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM][count % 4]
                moment, seconds = kill_once(agent, run, number, chance)
                steps, kept = check(agent, run, kept)
                print(f"| {agent} | {number.name} | {moment} | {seconds:.1f} | {steps:,} |", flush=True)
            total = (steps // EPOCH + 3) * EPOCH
            process = FORK.Process(target=train, args=(agent, run, total))
            process.start()
            process.join()
            steps, kept = check(agent, run, kept)
            assert process.exitcode == 0 and steps == total and kept == rows(run)
            assert (run / "export" / "1" / "saved_model.pb").exists() and not any(run.glob(".saving-*"))
            print(f"| {agent} | none: finished and exported | | | {steps:,} |", flush=True)


if __name__ == "__main__":
    main()

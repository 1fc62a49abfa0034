"""Stops `tfagents-lite train` with real signals at random moments, resumes it, and checks the run folder each time.

The env takes 5 ms a step and counts its steps, which shows how many updates had finished. PPO's epoch is far longer
than the run, so only signals and the clock save it. DQN's is one rollout, so that signals land in checkpoints. Each
process is forked from one that has only imported TensorFlow, which saves that import.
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
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import tfagents_lite as rl
from tfagents_lite import cli
from tfagents_lite.cli.run_folder import RunFolder

FORK = multiprocessing.get_context("fork")
STEPS_TAKEN = FORK.RawValue("q")
STEP_SECONDS, SAVE_SECONDS, ENDLESS = 0.005, 8, 2**24


class Case(NamedTuple):
    arguments: str
    rollout: int
    epoch: int
    steps_per_update: int
    earliest_step: int
    longest_wait: float


CASES = {
    "ppo": Case("rollout_steps=128 batch_size=256 update_epochs=4", 1024, ENDLESS, 64, 1, 20),
    "dqn": Case("rollout_steps=4 warmup_steps=128 train_every=16 gradient_steps=1", 32, 32, 16, 33, 4),
}


class Slow(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        time.sleep(STEP_SECONDS)
        STEPS_TAKEN.value += 1
        return self.env.step(action)


def train(agent, run, steps):
    words = f"train {agent} __main__:Slow --resume --seed 0 --num-envs 8 --set {CASES[agent].arguments}"
    words += f" --save-every {SAVE_SECONDS} --steps {steps} --epochs {max(1, steps // CASES[agent].epoch)}"
    with open(os.devnull, "w") as nowhere:
        sys.stdout = sys.stderr = nowhere
        sys.exit(cli.main([*words.split(), "--out", str(run)]))


def inspect(run):
    for spare in filter(Path.exists, (run / "best.keras", run / "previous.keras")):
        rl.load(spare)
    agent = rl.load(run / "agent.keras")
    assert all(np.isfinite(weight).all() for weight in agent.get_weights())
    return agent.env_steps, int(agent.optimizer.iterations)


def rows(run):
    return [(row["epoch"], row["env_steps"], row["loss"]) for row in RunFolder(run).read_rows()]


def check(agent, run, kept):
    """Returns the checkpoint's step, and the log's rows up to it. `kept` is those rows at the last check."""
    if not (run / "agent.keras").exists():
        assert not kept
        return 0, []
    with ProcessPoolExecutor(1, FORK) as pool:
        steps, updates = pool.submit(inspect, run).result()
    case, log = CASES[agent], rows(run)
    assert [row[0] for row in log] == list(range(len(log)))
    assert all(0 < gap <= case.epoch for gap in np.diff([0, *(row[1] for row in log)])), "a gap or a repeated row"
    saved = [row for row in log if row[1] <= steps]
    assert len(log) - len(saved) <= 1, "the log and the checkpoint disagree"
    assert saved[: len(kept)] == kept, "a saved row was lost"
    # A lost optimiser would start its count again, and a lost replay would repeat the warm-up's 8 idle rounds.
    idle = steps // case.steps_per_update - updates
    assert 0 <= idle <= (10 if agent == "dqn" else 0), f"{updates} updates in {steps} steps"
    return steps, saved


def kill_once(agent, run, number, chance):
    """Returns what the signal landed in, the steps that had been learnt from, and the seconds taken to exit."""
    STEPS_TAKEN.value = 0
    process, case = FORK.Process(target=train, args=(agent, run, ENDLESS)), CASES[agent]
    process.start()
    try:
        starting = chance.random() < 0.15
        while not starting and STEPS_TAKEN.value < case.earliest_step:
            assert process.is_alive()
            time.sleep(0.02)
        time.sleep(chance.uniform(0.2, 3 if starting else case.longest_wait))
        moment = "a write" if any(run.glob(".saving-*")) else "training" if STEPS_TAKEN.value else "start-up"
        sent = time.monotonic()
        os.kill(process.pid, number)
        process.join(60)
        assert process.exitcode in (-number, 128 + number), process.exitcode
        # A rollout's updates have finished once the env has taken a step of the next.
        return moment, max(0, STEPS_TAKEN.value - 1) // case.rollout * case.rollout, time.monotonic() - sent
    finally:
        process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10, help="for each agent")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--agents", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    assert rl.PPO and rl.DQN  # Imports TensorFlow.
    print("| Agent | Signal | During | Seconds to exit | Checkpoint at step | Learnt steps lost |\n" + "|---" * 6 + "|")
    for agent in options.agents:
        case, chance = CASES[agent], random.Random(options.seed)
        with tempfile.TemporaryDirectory() as folder:
            run, steps, kept = Path(folder, "run"), 0, []
            numbers = [(signal.SIGKILL, signal.SIGTERM)[count % 2] for count in range(options.kills)]
            for number in chance.sample(numbers, len(numbers)):
                moment, learnt, seconds = kill_once(agent, run, number, chance)
                before, (steps, kept) = steps, check(agent, run, kept)
                lost = max(0, before + learnt - steps)
                print(f"| {agent} | {number.name} | {moment} | {seconds:.1f} | {steps:,} | {lost:,} |", flush=True)
                assert lost <= (0 if number == signal.SIGTERM else SAVE_SECONDS / STEP_SECONDS)
            total = steps + 2 * case.rollout
            process = FORK.Process(target=train, args=(agent, run, total))
            process.start()
            process.join()
            steps, kept = check(agent, run, kept)
            assert process.exitcode == 0 and steps == total and kept == rows(run)
            assert (run / "export" / "1" / "saved_model.pb").exists() and not any(run.glob(".saving-*"))
            print(f"| {agent} | none: finished and exported | | | {steps:,} | |", flush=True)


if __name__ == "__main__":
    main()

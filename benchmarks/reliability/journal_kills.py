"""Kills `online` loops that share a journal at random moments, and then lets its disk fill up.

Each writer has its own agent, which it saves now and then. It notes what `act` and `observe` have returned from, and
sends its last rewards again after a restart. Every note must be in the journal, and every agent must end with one step
for each reward. Each process is forked from one that has only imported TensorFlow, which saves that import.
"""

import argparse
import multiprocessing
import os
import random
import resource
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym

import tfagents_lite as rl

FORK = multiprocessing.get_context("fork")
SPACES = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(3)
LATE, SAVE_EVERY = 20, 200
Bandit = rl.Bandit


def reward_of(ticket):
    return float(random.Random(ticket).random() < 0.3)


def notes_of(folder, name="*"):
    lines = [line for file in folder.glob(f"{name}.notes") for line in file.read_text().splitlines(keepends=True)]
    return [line.split() for line in lines if line.endswith("\n")]


def open_loop(folder, name):
    saved = folder / f"{name}.keras"
    agent = rl.load(saved) if saved.exists() else Bandit(seed=0)
    return agent, agent.online(*SPACES, journal=folder / "decisions.db")


def write(folder, name, is_writing):
    agent, live = open_loop(folder, name)
    waiting = [ticket for verb, ticket, _ in notes_of(folder, name) if verb == "act"][-2 * LATE :]
    notes = os.open(folder / f"{name}.notes", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for count in range(1, 2**62):
        action, ticket = live.act(SPACES[0].sample())
        os.write(notes, f"act {ticket} {action}\n".encode())
        waiting.append(ticket)
        while len(waiting) > LATE:
            live.observe(ticket := waiting.pop(0), reward_of(ticket), terminated=True)
            os.write(notes, f"observe {ticket} {reward_of(ticket)}\n".encode())
        is_writing.value = True
        if count % SAVE_EVERY == 0:
            agent.save(folder / f"{name}.keras")
        time.sleep(0.005)  # Each agent learns from all the writers, and one that restarts must be able to catch up.


def count_steps(folder, name):
    agent, live = open_loop(folder, name)
    live.close()
    return agent.env_steps


def fill_disk(folder):
    """No file of this process may grow past a limit, which is lifted after each error."""
    agent, live = open_loop(folder, "alone")
    errors, unlimited = [], resource.getrlimit(resource.RLIMIT_FSIZE)

    def until_it_works(call, *arguments, **options):
        try:
            return call(*arguments, **options)
        except OSError as error:
            errors.append(str(error))
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
            return call(*arguments, **options)

    for number in range(500):
        if number % 25 == 0:
            size = (folder / "decisions.db-wal").stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + random.randrange(100_000), unlimited[1]))
        until_it_works(live.act, SPACES[0].sample(), ticket=number)
        until_it_works(live.observe, number, number % 2, terminated=True)
    live.close()
    assert errors and agent.env_steps == len(rl.Log.from_journal(folder / "decisions.db")) == 500 and not live.pending
    return (
        f"A full disk: {len(errors)} calls failed and were made again. All 500 rewards were learnt once.\n{errors[0]}"
    )


def in_a_child(function, *arguments):
    with FORK.Pool(1) as pool:
        return pool.apply(function, arguments)


def kill_writers(folder, writers, kills):
    def start(name):
        process = FORK.Process(target=write, args=(folder, name, is_writing := FORK.RawValue("b")), daemon=True)
        process.start()
        return process, is_writing

    running = {name: start(name) for name in range(writers)}
    for _ in range(kills):
        process, is_writing = running[name := random.randrange(writers)]
        waits_for_it = random.random() < 0.8  # The others may land in its start.
        while waits_for_it and not is_writing.value and process.is_alive():
            time.sleep(0.1)
        time.sleep(random.uniform(0, 3))
        assert all(x.is_alive() for x, _ in running.values()), "A writer has failed."
        process.kill(), process.join()
        running[name] = start(name)
    for process, _ in running.values():
        process.kill(), process.join()
    with closing(sqlite3.connect(folder / "decisions.db")) as file:
        assert file.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        kept = {"act": dict(file.execute("SELECT ticket, action FROM decisions"))}
        kept["observe"] = dict(file.execute("SELECT ticket, reward FROM rewards JOIN decisions ON decision = id"))
    notes = notes_of(folder)
    lost = [ticket for verb, ticket, value in notes if str(kept[verb].get(ticket)) != value]
    steps = [in_a_child(count_steps, folder, name) for name in range(writers)]
    print(f"{kills} SIGKILLs among {writers} writers: {len(lost)} of {len(notes):,} acknowledged calls were lost.")
    print(f"The journal has {len(kept['observe']):,} rewards, and the agents have learnt from {steps}.", flush=True)
    assert not lost and set(steps) == {len(kept["observe"])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--writers", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as shared, tempfile.TemporaryDirectory() as full:
        kill_writers(Path(shared), options.writers, options.kills)
        print(in_a_child(fill_disk, Path(full)))

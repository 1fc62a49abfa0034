"""How long `act` takes with a journal and 20 candidates while a `Bandit` learns, and whether a long journal slows it.

The targets are a median of 2 ms and a p99 of 20 ms. The journal is grown by copying its rows, which the agent is told
that it has learnt from. A tenth of them stay pending.
"""

import argparse
import sqlite3
import tempfile
import time
import uuid
from collections import deque
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil

import tfagents_lite as rl

OBSERVATIONS = gym.spaces.Dict(visitor=gym.spaces.Box(-9, 9, (5,)), items=gym.spaces.Box(-9, 9, (20, 5)))
LATE = 100
COPY = """
    WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < ?)
    INSERT INTO decisions
        (ticket, time, model, version, form, episode, named, step, action, propensity, internals, inputs)
    SELECT hex(randomblob(16)), time, model, version, form, episode, named, 0, action, propensity, internals, inputs
    FROM decisions, copies WHERE id = 1"""
ANSWER = """
    INSERT INTO rewards (number, previous, decision, time, reward, is_default, terminated, truncated)
    SELECT :last + row_number() OVER (), :last + row_number() OVER () - 1, id, time, id % 2, 0, 1, 0
    FROM decisions WHERE id > :rows AND id % 10"""


def grow(path, agent, rows):
    with closing(sqlite3.connect(path)) as file, file:
        file.execute("PRAGMA cache_size = -100000")
        before, last = file.execute("SELECT (SELECT max(id) FROM decisions), max(number) FROM rewards").fetchone()
        if rows > before:
            file.execute(COPY, [rows - before])
            added = file.execute(ANSWER, {"last": last, "rows": before}).rowcount
            agent._marks.add(file.execute("SELECT id FROM journal").fetchone()[0], [last, last + added])


def serve(live, requests):
    """The seconds of each `act` and `observe`. The tickets are random, which is the worst case for their index."""
    random, waiting, acts, observes = np.random.default_rng(0), deque(), [], []
    for request in range(requests):
        seen = {key: np.float32(random.normal(size=space.shape)) for key, space in OBSERVATIONS.items()}
        ticket, start = uuid.uuid4(), time.perf_counter()
        action, _ = live.act(seen, ticket=ticket)
        acts.append(time.perf_counter() - start)
        waiting.append((ticket, float(seen["visitor"] @ seen["items"][action] > random.normal(2))))
        while len(waiting) > (LATE if request + 1 < requests else 0):
            start = time.perf_counter()
            live.observe(*waiting.popleft(), terminated=True)
            observes.append(time.perf_counter() - start)
    return acts, observes


def measure(agent, path, rows, requests):
    start = time.perf_counter()
    with agent.online(journal=path) as live:
        opening = time.perf_counter() - start
        acts, observes = serve(live, requests)
        megabytes = psutil.Process().memory_info().rss / 1e6
    times = [*np.percentile(acts, [50, 99, 100]), *np.percentile(observes, [50, 99])]
    cells = " | ".join(f"{1000 * x:.2f}" for x in times)
    print(f"| {rows} | {opening:.1f} | {cells} | {megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--folder", help="on the disk to measure. By default, the temporary one")
    options, agent = parser.parse_args(), rl.Bandit(candidates="items", seed=0)
    print(
        "| Rows | Opening, s | `act`: median, ms | p99 | Longest | `observe`: median | p99 | MB |\n" + "|---" * 8 + "|"
    )
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        with agent.online(
            OBSERVATIONS, gym.spaces.Discrete(20), journal=(path := Path(folder, "decisions.db"))
        ) as live:
            serve(live, options.requests // 2)
        for rows in options.rows:
            grow(path, agent, rows)
            measure(agent, path, f"{rows:,}", options.requests)
        measure(agent, None, "no journal", options.requests)

"""Time and memory of `Log.from_csv` on generated logs, whose episodes are interleaved."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import tfagents_lite as rl

CHUNK = 10_000


def write_log(path, rows):
    """In chunks, so that writing leaves no freed memory for the reader to reuse unseen."""
    random = np.random.default_rng(0)
    for first in range(0, rows, CHUNK):
        chunk = {
            "customer": [f"c{row % (rows // 10)}" for row in range(first, first + CHUNK)],
            "segment": random.choice(["casual", "regular", "loyal"], CHUNK),
            "uses_app": random.integers(2, size=CHUNK),
            "spend": random.normal(100, 30, CHUNK).round(2),
            "score": random.normal(size=CHUNK),
            "offer": random.choice(["nothing", "coupon", "gift"], CHUNK),
        }
        pd.DataFrame(chunk).to_csv(path, mode="a", header=not first, index=False)


def megabytes(field):
    """Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def main():
    from_csv = rl.Log.from_csv  # Imports TensorFlow before anything is measured.
    print("| Rows | File, MB | CPU seconds | Peak memory added, MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for rows in (500_000, 5_000_000):
            write_log(path := Path(folder, f"{rows}.csv"), rows)
            memory, started = megabytes("VmRSS"), time.process_time()
            log = from_csv(path, state=["segment", "uses_app", "spend", "score"], action="offer", episode="customer")
            seconds, peak = time.process_time() - started, megabytes("VmHWM") - memory
            print(f"| {len(log):,} | {path.stat().st_size / 2**20:.1f} | {seconds:.2f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()

"""Host PPO's CPU time for each step, here and in another checkout: `reading_cost.py OTHER_FOLDER`.

The two processes take turns, one epoch at a time, so that whatever else the machine does slows both alike.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym

import tfagents_lite as rl

STEPS, TURNS = 2048, 100
CASES = {
    "CartPole, 8 copies": (lambda: lambda: gym.make("CartPole-v1"), {}),
    "CartPole, a SyncVectorEnv of 8": (lambda: gym.make_vec("CartPole-v1", 8, "sync"), {}),
    "CartPole, a native vector env of 8": (lambda: gym.make_vec("CartPole-v1", 8), {}),
    "Taxi with masks, a SyncVectorEnv of 8": (lambda: gym.make_vec("Taxi-v4", 8, "sync"), {"action_mask": True}),
}


def take_turns():
    kind = rl.PPO  # Before Keras, so that TensorFlow loads quietly.
    import keras

    class Turns(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            input()
            self.started = time.process_time()

        def on_epoch_end(self, epoch, logs=None):
            print((time.process_time() - self.started) / STEPS, flush=True)

    for make, options in CASES.values():
        kind(seed=0, **options).fit(make(), STEPS * (TURNS + 1), epochs=TURNS + 1, callbacks=[Turns()], verbose=0)


def start(folder):
    variables = os.environ | {"PYTHONPATH": str(folder), "TF_NUM_INTRAOP_THREADS": "1"}
    command = [sys.executable, __file__, "--take-turns"]
    return subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def turn(process):
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main(other):
    with start(Path(__file__).parents[2]) as here, start(Path(other).resolve()) as there:
        for name in CASES:
            seconds = {here: [], there: []}
            for index in range(TURNS + 1):
                for process in (here, there)[:: 1 if index % 2 else -1]:
                    seconds[process].append(turn(process))
            ours, theirs = seconds[here][1:], seconds[there][1:]  # The first turn compiles.
            low, ratio, high = statistics.quantiles(a / b for a, b in zip(ours, theirs, strict=True))
            print(
                f"{name}: {statistics.median(ours) * 1e6:.1f} us a step against {statistics.median(theirs) * 1e6:.1f}, "
                f"{ratio - 1:+.1%} (quartiles {low - 1:+.1%} and {high - 1:+.1%})",
                flush=True,
            )


if __name__ == "__main__":
    take_turns() if sys.argv[1] == "--take-turns" else main(sys.argv[1])

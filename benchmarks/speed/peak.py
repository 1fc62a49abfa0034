"""How many env steps a second the processor could train, if it did nothing but the networks' products at its peak."""

import itertools
import sys
import time

import tensorflow as tf
from protocol import report

SIDE = 1024


def dense(*sizes):
    return sum(inputs * outputs for inputs, outputs in itertools.pairwise(sizes))


FIRST_CONVOLUTION = 20 * 20 * 32 * (8 * 8 * 4)
NATURE_CNN = FIRST_CONVOLUTION + 9 * 9 * 64 * (4 * 4 * 32) + 7 * 7 * 64 * (3 * 3 * 64) + dense(3136, 512, 7)
# For each env step: one pass to act, then the update's. Training a network on a row costs three passes.
MULTIPLY_ADDS = {
    "ppo": (dense(4, 64, 64, 2) + dense(4, 64, 64, 1)) * (1 + 4 * 3),
    "dqn": dense(4, 64, 64, 2) * (1 + 16 * (3 + 1)),
    # The next action, two targets, two critics trained, and the actor trained through both critics.
    "sac": dense(4, 256, 256, 1) * (1 + 256 * (1 + 2 + 2 * 3 + 3 + 2 * 2)),
    # The screens themselves take no gradient.
    "atari": NATURE_CNN + 4 * (3 * NATURE_CNN - FIRST_CONVOLUTION),
}


def main(work):
    """Each line on stdin asks for one figure, from the quickest of 20 large float32 products."""
    matrix = tf.random.normal([SIDE, SIDE])

    def seconds():
        started = time.perf_counter()
        tf.matmul(matrix, matrix).numpy()
        return time.perf_counter() - started

    report()
    for _ in sys.stdin:
        report(value=SIDE**3 / min(seconds() for _ in range(20)) / MULTIPLY_ADDS[work])


main(sys.argv[1])

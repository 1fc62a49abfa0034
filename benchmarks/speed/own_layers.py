"""Times the two layers that we compute ourselves beside Keras's, as a gradient step inside an XLA loop."""

import statistics
import time

import keras
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.core.trajectory import PolicyInput
from tfagents_lite.models.layers import LayerNorm
from tfagents_lite.models.memory import Memory


def normed_network(make_norm):
    """DQN's default: two hidden layers of 64, on a batch of 64."""
    layers = [
        x for index in range(2) for x in (keras.layers.Dense(64), make_norm(f"norm_{index}"), keras.layers.ReLU())
    ]
    network, batch = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(3)]), tf.random.normal([64, 4])
    return network, lambda: network(batch)


def unrolled(cell):
    """A minibatch of PPO's: 8 sequences of 32 steps."""
    memory, features = Memory(cell, 64, 64, 0), tf.random.normal([256, 64])
    elapsed = tf.tile(tf.range(32)[:, None], [1, 8])
    inputs = PolicyInput((), (), tf.zeros([32, 8, 128]), tf.zeros([32, 8]), elapsed)
    return memory, lambda: memory.unroll(features, inputs, None, False)[0]


def timer(layer, forward, steps):
    def step(_):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(forward()))
        for weight, gradient in zip(layer.weights, tape.gradient(loss, layer.weights), strict=True):
            weight.assign_sub(1e-4 * gradient)

    run = tf.function(lambda: graph.repeat(steps, step), jit_compile=True, autograph=False)
    run()

    def microseconds():
        started = time.process_time()
        run()
        layer.weights[0].numpy()
        return (time.process_time() - started) / steps * 1e6

    return microseconds


def main():
    tf.config.threading.set_intra_op_parallelism_threads(1)
    norms = [lambda name: LayerNorm(64, name), lambda name: keras.layers.LayerNormalization(name=name)]
    pairs = {
        "Layer norm": [timer(*normed_network(norm), 5000) for norm in norms],
        "LSTM": [timer(*unrolled(cell), 300) for cell in ("lstm", keras.layers.LSTMCell(64))],
    }
    print("| Layer | Ours, us | Keras's, us | Ratio |\n|---|---|---|---|")
    for name, timers in pairs.items():
        ours, theirs = map(statistics.median, zip(*([x() for x in timers] for _ in range(5)), strict=True))
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()

"""Trains on the first GPU, and checks where the tensors went. `make gpu-check` runs it.

With --second-cpu, a second logical CPU device stands in for the card. That tests placement, but no GPU kernel.
"""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf

import tfagents_lite as rl
from tfagents_lite.compiling import devices


def choose_device(second_cpu):
    if second_cpu:
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        return "/device:CPU:1"
    if not tf.config.list_physical_devices("GPU"):
        raise SystemExit('TensorFlow sees no GPU. On Linux, install "tensorflow[and-cuda]".')
    return "/device:GPU:0"


def check(passed, claim):
    print("ok    " if passed else "FAILED", claim, flush=True)
    return bool(passed)


def checks(device, quick):
    agent = rl.PPO(seed=0)  # Made outside the scope, and fitted inside it.
    with tf.device(device):
        agent.fit("CartPole-v1", 20_000, verbose=0)
    agent.fit("CartPole-v1", 20_000, verbose=0)
    yield check(all(x.value.device.endswith(device) for x in agent.weights), "PPO's weights are on the device")
    yield check(agent.evaluate("CartPole-v1", 3, seed=0).mean > 150, "it learns CartPole")
    with tempfile.TemporaryDirectory() as folder:
        agent.save(Path(folder, "agent.keras"))
        with tf.device(devices.HOST):
            on_host = rl.load(Path(folder, "agent.keras")).estimates(np.zeros(4))["value"]
        yield check(np.isclose(on_host, agent.estimates(np.zeros(4))["value"], rtol=1e-2), "it loads on the host")
        yield check(Path(agent.export(folder), "saved_model.pb").exists(), "it exports")

    screens = rl.envs.GymnasiumView(rl.envs.PixelGrid(9, 4))
    for free, place in [(10**6, devices.HOST), (10**12, device)][: 1 if quick else 2]:
        agent = rl.DQN(seed=0, replay_capacity=1000, warmup_steps=16, batch_size=4)
        with (
            tf.device(device),
            mock.patch.object(devices, "free_bytes", lambda x, free=free: free if x.endswith(device) else 10**12),
        ):
            agent.fit(screens, 32, verbose=0)
        ring = agent._trainer.experience.buffer.ring
        trained = int(agent.optimizer.iterations) > 0 and np.isfinite(agent.history.history["loss"]).all()
        yield check(
            trained and ring.written.device.endswith(place), f"with {free:,} bytes free, DQN replays on {place}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--second-cpu", action="store_true")
    second_cpu = parser.parse_args().second_cpu
    if not all(list(checks(choose_device(second_cpu), quick=second_cpu))):
        raise SystemExit(1)
    print("All checks passed.")

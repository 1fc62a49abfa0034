"""What users wait for before any learning: a launch, the next trial of a sweep, and the first fit on a wide space.

Each figure is the CPU time of a new process, with one thread.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import tfagents_lite as rl


class Still(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self._observation = observation_space.sample()

    def reset(self, *, seed=None, options=None):
        return self._observation, {}

    def step(self, action):
        return self._observation, 1.0, False, False, {}


def numbers(size):
    return Box(-1, 1, (size,))


ENVS = {
    "cartpole": lambda _: gym.make("CartPole-v1"),
    "flat": lambda width: Still(numbers(width), Discrete(3)),
    "Dict leaves": lambda width: Still(Dict({f"x{i}": numbers(1) for i in range(width)}), Discrete(3)),
    "MultiDiscrete parts": lambda width: Still(numbers(width), MultiDiscrete(np.full(width, 3))),
}


def first_updates(env, width, trials):
    """Prints the seconds of each trial's first update, without importing TensorFlow and Keras."""
    rl._import_tensorflow()
    clock = [time.process_time()]
    for trial in range(int(trials)):
        agent = rl.PPO(seed=trial, gamma=0.99 - 0.01 * trial)
        agent.fit(lambda: ENVS[env](int(width)), 1, verbose=0)
        clock.append(time.process_time())
    print(json.dumps(np.diff(clock).tolist()))


def launch(env, width=0, trials=1, cache=""):
    variables = os.environ | {"TFAGENTS_LITE_CACHE": cache, "TF_NUM_INTRAOP_THREADS": "1"}
    command = [sys.executable, "-W", "ignore", __file__, env, str(width), str(trials)]
    return json.loads(subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE).stdout)


def main():
    first, second = launch("cartpole", trials=2)
    print(f"With no cache, the first update takes {first:.1f} s, and a sweep's next trial {second / first:.2f}x that.")
    with tempfile.TemporaryDirectory() as cache:
        (filling,), (again,) = (launch("cartpole", cache=cache) for _ in range(2))
    print(f"With the cache it takes {filling:.1f} s, and {again:.1f} s when the script is run again.", flush=True)
    (flat,) = launch("flat", 60)
    for env, width in itertools.product(["MultiDiscrete parts", "Dict leaves"], [60, 200]):
        print(f"{width} {env}: {launch(env, width)[0] / flat:.2f}x a flat space's {flat:.1f} s.", flush=True)


if __name__ == "__main__":
    first_updates(*sys.argv[1:]) if sys.argv[1:] else main()

"""What users wait for before any learning: a launch, the next trial of a sweep, and the first fit on a wide space.

Each figure is the median of several new processes. Run it on an idle machine.
"""

import itertools
import json
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import tfagents_lite as rl

LAUNCHES = 3
IMPORTS = "import tensorflow, keras"
SCRIPT = "import gymnasium, tfagents_lite as rl; rl.PPO().fit(lambda: gymnasium.make('CartPole-v1'), 1, verbose=0)"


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
    clock = [time.perf_counter()]
    for trial in range(int(trials)):
        agent = rl.PPO(seed=trial, gamma=0.99 - 0.01 * trial)
        agent.fit(lambda: ENVS[env](int(width)), 1, verbose=0)
        clock.append(time.perf_counter())
    print(json.dumps(np.diff(clock).tolist()))


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout


def seconds_to_run(code):
    started = time.time()
    return float(python("-c", f"{code}; import time; print(time.time())")) - started


def trial_seconds(env, width=0, trials=1):
    return np.median([json.loads(python(__file__, env, width, trials)) for _ in range(LAUNCHES)], axis=0)


def launches():
    imports, first = np.median([[seconds_to_run(code) for code in (IMPORTS, SCRIPT)] for _ in range(LAUNCHES)], axis=0)
    print(f"From launch: imports take {imports:.1f} s, and the first update {first:.1f} s.")


def sweep():
    first, second = trial_seconds("cartpole", trials=2)
    print(f"After the imports, a first trial takes {first:.1f} s, and the next {second:.1f} s: {second / first:.2f}x.")


def widths():
    (flat,) = trial_seconds("flat", 60)
    for env, width in itertools.product(["MultiDiscrete parts", "Dict leaves"], [60, 200]):
        print(f"{width} {env}: {trial_seconds(env, width)[0] / flat:.2f}x a flat space's {flat:.1f} s.", flush=True)


def main():
    launches()
    sweep()
    widths()


if __name__ == "__main__":
    first_updates(*sys.argv[1:]) if sys.argv[1:] else main()

"""A user's own envs, as the command line finds them by module:Class and module:EnvId."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import tensorflow as tf


class Guess(gym.Env):
    """Pays 1 for naming the bit that it shows, four times an episode."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    steps = 0
    on_step = None
    """Tests set it to a function of the steps that all copies have taken."""

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = 0
        return self._show(), {}

    def step(self, action):
        Guess.steps += 1
        if Guess.on_step:
            Guess.on_step(Guess.steps)
        reward, self.elapsed = float(action == self.bit), self.elapsed + 1
        return self._show(), reward, self.elapsed == 4, False, {}

    def render(self):
        return np.full((16, 24, 3), 50 * self.elapsed, np.uint8)

    def _show(self):
        self.bit = self.np_random.integers(2)
        return np.array([self.bit], np.float32)


class Blind(Guess):
    def __init__(self):
        super().__init__()


class Chatty(Guess):
    def reset(self, **options):
        print("a new episode")
        return super().reset(**options)


class Sized(Guess):
    def __init__(self, size):
        super().__init__()


class Stuck(Guess):
    """Once the file named by STUCK_FLAG exists, it deletes it at step 20 of 32, and stays in C++ for minutes."""

    def step(self, action):
        flag = Path(os.environ["STUCK_FLAG"])
        if Guess.steps % 32 == 20 and flag.exists():
            spin = tf.function(lambda: tf.while_loop(lambda i: i < 2e9, lambda i: [i + 1], [tf.zeros([], "float64")]))
            spin = spin.get_concrete_function()
            flag.unlink()
            spin()
        time.sleep(0.002)
        return super().step(action)


gym.register("Guess-v0", Guess)


class Counted(Guess):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"ones": int(action), "bit": self.bit}


def contrary(observation):
    return 1 - int(observation[0])

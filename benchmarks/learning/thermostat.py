"""A heated room with a slow wall, and power that costs three times as much from 16:00 to 20:00. An episode is a day."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

QUARTER_HOURS, DEAR, COMFORT = 96, range(64, 80), (20, 23)


class Thermostat(gym.Env):
    observation_space, action_space = Box(-50, 60, (6,)), Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.mean_outside = 0, self.np_random.uniform(0, 10)
        self.air, self.wall = self.np_random.normal([21, 19], 0.3)
        return self._observation(), {}

    def step(self, action):
        power, (outside, price, *_) = float(action[0]), self._conditions()
        to_wall, draught = self.air - self.wall, self.np_random.normal(0, 0.05)
        self.air += 1.5 * power - 0.1 * to_wall - 0.02 * (self.air - outside) + draught
        self.wall += 0.02 * to_wall - 0.003 * (self.wall - outside)
        self.time += 1
        discomfort = abs(self.air - np.clip(self.air, *COMFORT))
        return self._observation(), -price * power - 2 * discomfort, False, self.time == QUARTER_HOURS, {}

    def _conditions(self):
        angle = 2 * np.pi * self.time / QUARTER_HOURS
        return self.mean_outside - 4 * np.cos(angle), 3.0 if self.time in DEAR else 1.0, np.sin(angle), np.cos(angle)

    def _observation(self):
        return np.float32([self.air, self.wall, *self._conditions()])


def controller(observation):
    """Proportional control towards 21.5 degrees, which takes no notice of the price."""
    return np.clip(0.35 + (21.5 - observation[:1]) / 2, 0, 1)

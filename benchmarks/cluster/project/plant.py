"""A user's env, in a module that only the head has."""

import socket
import time

import gymnasium as gym

PLAYED_ON = []


class Plant(gym.Wrapper):
    """CartPole that waits 5 ms in each step, as an env does that asks a device."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        PLAYED_ON.append(socket.if_nameindex()[-1][1])

    def step(self, action):
        time.sleep(0.005)
        return self.env.step(action)

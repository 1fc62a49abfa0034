"""A second reward stream, read from the env's `info`: the pendulum also pays for the energy that it uses."""

import gymnasium as gym
import keras

import tfagents_lite as rl


class Metered(gym.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"energy": float(action[0] ** 2)}


@keras.saving.register_keras_serializable("example")
class EnergyCost(rl.RewardStream):
    info_keys = ("energy",)

    def rewards(self, trajectory):
        return -trajectory.extras["energy"]


def make_env():
    return Metered(gym.make("Pendulum-v1"))


if __name__ == "__main__":
    for price in (0.0, 3.0):
        agent = rl.SAC(seed=0, intrinsic=[EnergyCost(weight=price)])
        agent.fit(make_env, 10_000, verbose=0)
        score = agent.evaluate(make_env, seed=0, info_metrics={"energy": "sum"})
        print(f"price {price}: return {score.mean:.0f}, energy {score.info['energy'].mean():.0f}")

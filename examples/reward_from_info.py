"""A second reward stream, read from the env's `info`: the cart also pays for its distance from a parking place."""

import gymnasium as gym
import keras

import tfagents_lite as rl


class Parking(gym.Wrapper):
    def step(self, action):
        observation, *outcome, info = self.env.step(action)
        return observation, *outcome, info | {"distance": abs(observation[0] - 1.0)}


@keras.saving.register_keras_serializable("example")
class DistanceCost(rl.RewardStream):
    info_keys = ("distance",)

    def rewards(self, trajectory):
        return -trajectory.extras["distance"]


def make_env():
    return Parking(gym.make("CartPole-v1"))


if __name__ == "__main__":
    for price in (0.0, 0.5):
        agent = rl.PPO(seed=0, intrinsic=[DistanceCost(weight=price)])
        agent.fit(make_env, 200_000, verbose=0)
        score = agent.evaluate(make_env, seed=0, info_metrics={"distance": "mean"})
        print(f"price {price}: return {score.mean:.0f}, mean distance {score.info['distance'].mean():.2f}")

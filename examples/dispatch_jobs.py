"""From a queue of jobs to a served policy. It learns on 10 jobs, and then orders 200.

It needs the "serve" extra.
"""

import tempfile

import gymnasium as gym
import numpy as np

import tfagents_lite as rl


class Queue(gym.Env):
    """One machine. A job has a duration and a weight, and costs its weight for as long as it is not done."""

    observation_space = gym.spaces.Dict(jobs=gym.spaces.Sequence(gym.spaces.Box(0, 10, (2,)), stack=True))
    action_space = gym.spaces.Discrete(500)  # A place in the list, which has at most 500 jobs.

    def __init__(self, count=10):
        self.count = count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs = self.np_random.uniform(1, 10, (self.count, 2)).astype(np.float32)
        return {"jobs": self.jobs}, {}

    def step(self, place):
        cost = self.jobs[place, 0] * self.jobs[:, 1].sum()
        self.jobs = np.delete(self.jobs, place, axis=0)
        return {"jobs": self.jobs}, -float(cost), len(self.jobs) == 0, False, {}


def optimal(observation):
    durations, weights = observation["jobs"].T
    return np.argmax(weights / durations)


def main():
    agent = rl.PPO(candidates="jobs", seed=0)
    agent.fit(Queue, steps=50_000)

    for count in (10, 200):
        own, best = (rl.evaluate(policy, Queue(count), episodes=5, seed=0).mean for policy in (agent, optimal))
        print(f"On {count} jobs it costs {own / best - 1:.2%} more than the optimum.")

    with tempfile.TemporaryDirectory() as models:
        agent.export(models)
        with (
            rl.serving.Server(models, "dispatch", port=0) as server,
            rl.serving.Client(server.url, "dispatch") as client,
        ):
            short, longer = [[8, 2], [1, 9]], [[5, 5], [9, 1], [7, 3], [2, 8]]
            print("Run next, in two queues:", client({"jobs": [short, longer]}))


if __name__ == "__main__":
    main()

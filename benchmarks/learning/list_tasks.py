"""Tasks whose action picks from a list, and a wrapper that pads them by hand."""

import math

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence


class Dispatch(gym.Env):
    """Jobs wait for one machine, each at a cost for its time. The highest weight per duration first is optimal."""

    observation_space = Dict(items=Sequence(Box(0, 10, (2,)), stack=True))
    action_space = Discrete(500)

    def __init__(self, count=10):
        self.count = count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs = np.float32(self.np_random.uniform(1, 10, (self.count, 2)))
        return {"items": self.jobs}, {}

    def step(self, place):
        cost = float(self.jobs[place, 0] * self.jobs[:, 1].sum())
        self.jobs = np.delete(self.jobs, place, axis=0)
        return {"items": self.jobs}, -cost, not len(self.jobs), False, {}

    @staticmethod
    def best(observation):
        return np.argmax(observation["items"][:, 1] / observation["items"][:, 0])


class Tour(gym.Env):
    """The travelling salesman, among uniform cities of the unit square. It gives only their plain coordinates."""

    observation_space = Dict(items=Sequence(Box(0, 1, (2,)), stack=True), here=Box(0, 1, (2,)), home=Box(0, 1, (2,)))
    action_space = Discrete(100)

    def __init__(self, count=20):
        self.count = count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cities = self.np_random.random((self.count, 2), np.float32)
        self.seen = {"items": cities[1:], "here": cities[0], "home": cities[0]}
        return self.seen, {}

    def step(self, place):
        cities, here, home = self.seen["items"], self.seen["here"], self.seen["home"]
        self.seen = {
            "items": np.concatenate([cities[:place], cities[place + 1 :]]),
            "here": cities[place],
            "home": home,
        }
        is_last = len(cities) == 1
        length = math.dist(here, cities[place]) + (math.dist(cities[place], home) if is_last else 0)
        return self.seen, -length, is_last, False, {}

    @staticmethod
    def nearest(observation):
        return np.argmin(np.linalg.norm(observation["items"] - observation["here"], axis=1))


class Slate(gym.Env):
    """One step: show a user 3 of 20 items. A click is likelier the better an item matches, and the higher it stands.

    The reward is the clicks. The info has their expected number, and whether an item was shown twice.
    """

    observation_space = Dict(items=Box(-np.inf, np.inf, (20, 4)), user=Box(-np.inf, np.inf, (4,)))
    action_space = MultiDiscrete([20] * 3)
    ATTENTION = np.array([1.0, 0.7, 0.5])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        items, user = (self.np_random.standard_normal(shape, np.float32) for shape in ((20, 4), 4))
        self.seen = {"items": items, "user": user}
        return self.seen, {}

    def step(self, places):
        is_new = [place not in places[:turn] for turn, place in enumerate(places)]
        chances = is_new * self.ATTENTION / (1 + np.exp(2 - self.seen["items"][places] @ self.seen["user"]))
        clicks = float((self.np_random.random(3) < chances).sum())
        return self.seen, clicks, True, False, {"expected": chances.sum(), "repeats": not all(is_new)}

    @staticmethod
    def best(observation):
        return np.argsort(-observation["items"] @ observation["user"])[:3]


class JobShop(gym.Env):
    """job-shop-lib's env, with a new shop in each episode. An item is a job that is not done.

    It has the env's own features of that job, of its next operation and of that one's machine. As for the published
    dispatching rules, only jobs that can start at once are legal.
    """

    observation_space = Dict(items=Sequence(Box(-np.inf, np.inf, (8,)), stack=True))
    action_space = Discrete(20)

    def __init__(self, name=None):
        self.name = name

    def reset(self, *, seed=None, options=None):
        from job_shop_lib import JobShopInstance, benchmarking, dispatching, graphs, reinforcement_learning

        super().reset(seed=seed)
        if self.name:
            shop = benchmarking.load_benchmark_instance(self.name)
        else:
            size = self.np_random.integers(6, 11)
            routes = [self.np_random.permutation(size).tolist() for _ in range(size)]
            shop = JobShopInstance.from_matrices(self.np_random.integers(1, 100, (size, size)).tolist(), routes)
        self.shop = reinforcement_learning.SingleJobShopGraphEnv(
            graphs.build_resource_task_graph(shop),
            ["duration", "remaining_operations", "earliest_start_time"],
            ready_operations_filter=dispatching.filter_non_immediate_operations,
        )
        return self.view(self.shop.reset()[0])

    def step(self, place):
        seen, reward, is_done, _, _ = self.shop.step((self.next[place].job_id, -1))
        observation, info = self.view(seen)
        return observation, reward, is_done, False, info

    def view(self, seen):
        self.next, legal = self.shop.dispatcher.raw_ready_operations(), self.shop.dispatcher.available_jobs()
        jobs, operations = [x.job_id for x in self.next], [x.operation_id for x in self.next]
        parts = seen["jobs"][jobs], seen["operations"][operations], seen["machines"][[x.machine_id for x in self.next]]
        return {"items": np.hstack(parts)}, {"action_mask": [job in legal for job in jobs]}


class Padded(gym.Wrapper):
    """What a user does without `candidates`: zeros up to a fixed length, and a mask."""

    def __init__(self, env, length):
        super().__init__(env)
        items = Box(-np.inf, np.inf, (length * env.observation_space["items"].feature_space.shape[0],))
        self.observation_space, self.action_space = Dict({**env.observation_space, "items": items}), Discrete(length)

    def reset(self, **options):
        return self.pad(*self.env.reset(**options))

    def step(self, action):
        observation, *outcome, info = self.env.step(action)
        observation, info = self.pad(observation, info)
        return observation, *outcome, info

    def pad(self, observation, info):
        items, mask = np.zeros(self.observation_space["items"].shape, np.float32), np.zeros(self.action_space.n, bool)
        items[: observation["items"].size] = observation["items"].ravel()
        mask[: len(observation["items"])] = info.get("action_mask", True)
        return {**observation, "items": items}, {"action_mask": mask}

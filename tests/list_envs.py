"""Small envs whose observations hold lists. Each knows its best action."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiBinary, MultiDiscrete, Sequence


class Queue(gym.Env):
    """Jobs with a duration and a weight wait for one machine. The highest weight per duration should go first."""

    observation_space = Dict(jobs=Sequence(Box(0, 10, (2,)), stack=True))
    action_space = Discrete(500)

    def __init__(self, count=6):
        self.count = count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs = np.float32(self.np_random.uniform(1, 10, (self.count, 2)))
        return {"jobs": self.jobs}, {}

    def step(self, place):
        cost = float(self.jobs[place, 0] * self.jobs[:, 1].sum())
        self.jobs = np.delete(self.jobs, place, axis=0)
        return {"jobs": self.jobs}, -cost, not len(self.jobs), False, {}

    @staticmethod
    def best(observation):
        return int(np.argmax(observation["jobs"][:, 1] / observation["jobs"][:, 0]))


class Shelf(gym.Env):
    """One step: each item that is picked pays its product with the customer's taste.

    Args:
        form: "sequence", of `count // 2` to `count` items, or "rows" of a Box.
        mask: None; "info", as long as the list; or "observation". Items with a negative first number are sold out.
    """

    def __init__(self, count=8, picks=1, form="sequence", mask=None):
        self.count, self.picks, self.form, self.mask = count, picks, form, mask
        items = Box(-1, 1, (count, 2)) if form == "rows" else Sequence(Box(-1, 1, (2,)), stack=True)
        legal = {"action_mask": MultiBinary(count)} if mask == "observation" else {}
        self.observation_space = Dict(items=items, taste=Box(-1, 1, (2,)), **legal)
        self.action_space = Discrete(count) if picks == 1 else MultiDiscrete([count] * picks)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        length = self.count if self.form == "rows" else self.np_random.integers(self.count // 2, self.count + 1)
        items, taste = (np.float32(self.np_random.uniform(-1, 1, shape)) for shape in ((length, 2), 2))
        self.legal = (items[:, 0] > 0) | (np.arange(length) < self.picks) | (self.mask is None)
        self.seen, self.info = {"items": items, "taste": taste}, {}
        if self.mask == "observation":
            self.seen["action_mask"] = np.int8(np.pad(self.legal, (0, self.count - length)))
        elif self.mask:
            self.info["action_mask"] = self.legal
        return self.seen, self.info

    def step(self, action):
        places = np.ravel(action)
        assert len(set(places)) == self.picks, f"{action} repeats an item"
        assert self.legal[places].all(), f"{action} is not legal"
        return self.seen, float((self.seen["items"][places] @ self.seen["taste"]).sum()), True, False, self.info

    def best(self, observation):
        """Without masks."""
        order = np.argsort(-observation["items"] @ observation["taste"])
        return order[0] if self.picks == 1 else order[: self.picks]


class Neighbour(gym.Env):
    """One step: of nodes that all look alike but one, pick the one that the marked node has an edge of kind 1 to."""

    observation_space = Graph(Box(0, 1, (1,)), Discrete(2))
    action_space = Discrete(100)

    def __init__(self, count=6):
        self.count = count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        marked, self.answer, decoy, other, *_ = self.np_random.permutation(self.count)
        links = np.int32([[marked, self.answer], [marked, decoy], [other, marked], [decoy, other]])
        nodes = np.float32(np.arange(self.count) == marked)[:, None]
        self.seen = GraphInstance(nodes, np.int64([1, 0, 1, 1]), links)
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.answer), True, False, {}


class History(gym.Env):
    """One step: say which of the two marked events came first. The action is a Discrete, or the sign of a Box."""

    observation_space = Dict(events=Sequence(Dict(kind=Discrete(3), size=Box(0, 1, (1,), np.float64))))

    def __init__(self, box=False):
        self.action_space = Box(-1, 1, (1,)) if box else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        kinds = self.np_random.permutation([1, 2, *[0] * self.np_random.integers(4)])
        self.answer = kinds[kinds > 0][0] - 1
        self.seen = {"events": tuple({"kind": kind, "size": self.np_random.random(1)} for kind in kinds)}
        return self.seen, {}

    def step(self, action):
        return self.seen, float((np.ravel(action)[0] > 0) == self.answer), True, False, {}

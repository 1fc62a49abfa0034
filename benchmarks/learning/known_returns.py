"""Generated logs, each with several policies whose true return is known.

A pair of a log and a policy is *fair* by how it was generated, whatever an estimate then says. The system does not
change, its state and episodes are known, and the propensities are true or absent. In every state the logging policy
takes the policy's choice about 5% of the time or more, or numbers within two deviations of it and on both sides.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
from inventory import ROLES, order_up_to, true_return, year_of_orders

import tfagents_lite as rl


class Pair(NamedTuple):
    name: str
    policy: Any
    truth: float
    fair: bool


@dataclasses.dataclass
class System:
    """Steps many episodes at once. A state is a dict of columns, and a time runs from 0 to 1, which is now."""

    random: np.random.Generator
    start: Callable
    """(count, time) -> state"""
    step: Callable
    """(state, action, step, time) -> state, reward"""
    length: int = 1
    ends: Callable | None = None
    """(state, step) -> whether the episode ends early"""

    def play(self, policy, episodes, time=None):
        """Each step's columns, and which episodes are still under way.

        `policy` gives the actions, or those and their propensities. `time` maps (episode, step) to a time.
        """
        ids, playing = np.arange(episodes), np.ones(episodes, bool)
        time = time or (lambda ids, step: np.ones(len(ids)))
        state = self.start(episodes, time(ids, 0))
        for step in range(self.length):
            action, chance = answer if isinstance(answer := policy(state), tuple) else (answer, 1.0)
            action = np.broadcast_to(action, episodes)
            after, reward = self.step(state, action, step, time(ids, step))
            ended = self.ends(after, step) if self.ends else np.zeros(episodes, bool)
            row = {"episode": ids, "step": step, "time": time(ids, step), "action": action, "chance": chance}
            row |= state | {f"next_{name}": x for name, x in after.items()} | {"reward": reward, "ended": ended}
            yield row, playing
            state, playing = after, playing & ~ended

    def table(self, policy, episodes, time=None):
        rows = [pd.DataFrame(row)[playing] for row, playing in self.play(policy, episodes, time)]
        return pd.concat(rows).sort_values(["episode", "step"], ignore_index=True)

    def log(self, table, **roles):
        state = list(self.start(1, np.ones(1)))
        episodes = {"episode": "episode", "terminated": False} if self.length > 1 else {}
        return rl.Log.from_frame(table, action="action", reward="reward", **{"state": state} | episodes | roles)

    def truth(self, policy):
        return sum(np.mean(row["reward"] * playing) for row, playing in self.play(policy, 600_000 // self.length))

    def pairs(self, rules, unfair=()):
        """`rules` work on a row and on a batch alike. The one named "random" says what that policy does."""
        return [
            Pair(name, "random" if name == "random" else rule, self.truth(rule), name not in unfair)
            for name, rule in rules.items()
        ]

    def coin(self, chance):
        """The logging policy that takes action 1 with `chance(state)`."""

        def policy(state):
            ones = np.broadcast_to(chance(state), np.shape(next(iter(state.values()))))
            action = (self.random.random(ones.shape) < ones) * 1
            return action, np.where(action, ones, 1 - ones)

        return policy

    def tossed(self, chance):
        """The same without its propensities, as a policy to judge."""
        return lambda state: self.coin(chance)(state)[0]


# States in which the log never shows an action.


def loans(random, share, shape, explores, length=1, propensities=False):
    """The old rule never approved a `share` of the applicants, and approving those is ruinous."""
    risky = {
        "tail": lambda x: x["risk"] > 1 - share,
        "band": lambda x: abs(x["risk"] - 0.6) < share / 2,
        "corner": lambda x: (x["risk"] > 1 - share**0.5) & (x["age"] < share**0.5),
        "slant": lambda x: x["risk"] + x["debt"] > 2 - (2 * share) ** 0.5,
        "label": lambda x: x["region"] == "islands",
    }[shape]

    def start(count, time):
        regions = random.choice(["north", "south", "west", "islands"], count, p=[*[(1 - share) / 3] * 3, share])
        return {name: random.random(count) for name in ("risk", "debt", "age", "income")} | {"region": regions}

    def step(x, action, step, time):
        gain = np.where(risky(x), -5 / share, 6 - 3 * x["risk"] + x["income"] + random.normal(0, 1, len(action)))
        return start(len(action), time), action * gain

    system, usual = System(random, start, step, length), 0.5 if explores else 1.0
    table = system.table(system.coin(lambda x: usual * (1 - risky(x))), random.integers(5000, 12_000) // length)
    rules = {
        "approve all": lambda x: 1,
        "approve all but the poorest": lambda x: 1 * (x["income"] > 0.02),
        "random": system.tossed(lambda x: 0.5),
        "approve the rest": lambda x: 1 - risky(x),
        "the logging policy": system.tossed(lambda x: usual * (1 - risky(x))),
        "approve the richer of the rest": lambda x: (1 - risky(x)) * (x["income"] > 0.5),
    }
    unfair = [*list(rules)[:3], *([] if explores else ["approve the richer of the rest"])]
    return system.log(table, propensity="chance" if propensities else None), system.pairs(rules, unfair)


def pressure(random):
    """Random pushes never took the pressure as high as steady pushing does, and up there the tank bursts."""

    def step(x, action, step, time):
        after = x["pressure"] + (2 * action - 1) * 0.5 + random.normal(0, 0.1, len(action))
        return {"pressure": after}, action + 0.1 * x["pressure"] - 50 * (after > 10)

    system = System(random, lambda count, time: {"pressure": random.normal(0, 0.3, count)}, step, 25)
    rules = {f"push below {x}": lambda row, x=x: 1 * (row["pressure"] < x) for x in (-1, 0, 1, 2, 10.5, 20)}
    log = system.log(system.table(system.coin(lambda x: 0.5), 300))
    return log, system.pairs(rules, ["push below 10.5", "push below 20"])


# Gaps between the logged actions.


def steering(random, shape, length=1):
    """Something stands in the gap. A policy is an offset from the road's bend."""
    bend = {"bend": 1.0}.get(shape, 0.0)

    def offsets(x):
        count = len(x["bend"])
        anywhere, sides = random.uniform(-1, 1, count), random.choice([-1, 1], count)
        if shape == "list":
            return random.choice(np.linspace(-1, 1, 9), count)
        if shape == "narrow":
            return sides * random.uniform(0.1, 1.2, count)
        if shape == "in some states":
            return np.where(x["speed"] > 0.96, sides * random.uniform(0.7, 1.2, count), 1.2 * anywhere)
        return sides + random.normal(0, 0.1, count)

    def start(count, time):
        return {"bend": random.uniform(-1, 1, count), "speed": random.random(count)}

    def step(x, action, step, time):
        offset = action - bend * x["bend"]
        hit = {"list": abs(offset - 0.125) < 0.05, "narrow": abs(offset) < 0.08}.get(shape, abs(offset) < 0.55)
        hit &= x["speed"] > (0.96 if shape == "in some states" else 0)
        return start(len(action), time), 5 + offset * (1 + x["speed"]) - 40 * hit + random.normal(0, 0.5, len(action))

    system = System(random, start, step, length)
    table = system.table(lambda x: bend * x["bend"] + offsets(x), 6000 // length)
    gap = 0.125 if shape == "list" else 0.0
    rules = {f"offset {y}": lambda x, y=y: bend * x["bend"] + y for y in (gap, gap + 0.02, -1.0, 1.0)}
    rules["in the gap when fastest"] = lambda x: bend * x["bend"] + np.where(x["speed"] > 0.98, gap, 1.0)
    rules["either side"] = lambda x: bend * x["bend"] + np.where(x["speed"] > 0.5, 1.0, -1.0)
    return system.log(table), system.pairs(rules, [f"offset {gap}", f"offset {gap + 0.02}", "in the gap when fastest"])


# Customers, for wrong propensities, drift, terminal horizons and unknown episodes.


def customers(random, length, effect=lambda time: 1, carried=lambda time: 1, rich=lambda time: 0.5, bonus=0.0):
    """An offer earns `effect` now and raises the next step's spending by `carried`. The last step pays a `bonus`."""

    def start(count, time):
        segments = np.where(random.random(count) < rich(time), "rich", "poor")
        return {"segment": segments, "spend": random.normal(0, 1, count)}

    def step(x, action, step, time):
        noise = random.normal(0, 0.5, (2, len(action)))
        reward = 8 + 4 * (x["segment"] == "rich") + x["spend"] + effect(time) * action + noise[0]
        reward += bonus * (step == length - 1) * x["spend"]
        return x | {"spend": 0.5 * x["spend"] + 0.5 * carried(time) * action + noise[1]}, reward

    return System(random, start, step, length)


def offer_rules(system):
    return {
        "always": lambda x: 1,
        "never": lambda x: 0,
        "to the rich": lambda x: 1 * (x["segment"] == "rich"),
        "to the poor": lambda x: 1 * (x["segment"] == "poor"),
        "to low spenders": lambda x: 1 * (x["spend"] < 0),
        "to high spenders": lambda x: 1 * (x["spend"] > 1),
        "random": system.tossed(lambda x: 0.5),
    }


def propensities(random, length, truth, claimed=None):
    system = customers(random, length)
    table = system.table(system.coin(truth), 8000 if length == 1 else 2500 * length)
    if claimed:
        table["chance"] = np.where(table.action, claimed, 1 - claimed)
    rules = offer_rules(system)
    return system.log(table, propensity="chance"), system.pairs(rules, rules if claimed else ())


def drift(random, length, side_by_side=False, propensities=False, **changes):
    system, episodes = customers(random, length, **changes), 6000 // (1 if propensities else length)

    def time(ids, step):
        return np.full(len(ids), step / (length - 1)) if side_by_side else (ids + step) / (episodes + length)

    table, rules = system.table(system.coin(lambda x: 0.5), episodes, time), offer_rules(system)
    log = system.log(table, order="time", propensity="chance" if propensities else None)
    return log, system.pairs(rules, rules if changes else ())


def horizon(random, length, bonus=0.0, ends=None):
    """The episodes end for good, and no clock is in the state."""
    system = customers(random, length, bonus=bonus)
    system.ends = ends and (lambda x, step: random.random(len(x["spend"])) < ends(x, step))
    log = system.log(system.table(system.coin(lambda x: 0.5), 600), terminated=True)
    return log, system.pairs(offer_rules(system))


def goodwill(random, kept):
    """An offer costs 1 and builds goodwill, which pays later. A share of it is `kept`, and no column shows it."""

    def start(count, time):
        return customers(random, 1).start(count, time) | {"goodwill": np.zeros(count)}

    def step(x, action, step, time):
        reward = 8 + x["spend"] + 2 * x["goodwill"] - action + random.normal(0, 1, len(action))
        return start(len(action), time) | {"goodwill": kept * x["goodwill"] + (1 - kept) * action}, reward

    system = System(random, start, step, 10)
    table, rules = system.table(system.coin(lambda x: 0.5), 600), offer_rules(system)
    return system.log(table, state=["segment", "spend"]), system.pairs(rules, rules)


def next_states(random, arrangement):
    """A table with `next_state` and no `episode`."""
    system = customers(random, 5)
    table, rules = system.table(system.coin(lambda x: 0.5), 800), offer_rules(system)
    table["ended"] = (table.step == 4) & (arrangement != "interleaved")
    if arrangement == "shuffled":
        table = table.sample(frac=1, random_state=random)
    elif arrangement == "interleaved":
        table = table.assign(batch=table.episode // 4).sort_values(["batch", "step"], kind="stable")
    log = system.log(table, episode=None, next_state=["next_segment", "next_spend"], terminated="ended")
    return log, system.pairs(rules, () if arrangement == "in sequence" else rules)


def live_loop(random, named, at_once):
    """Five cues make an episode, and matching one pays 1."""
    agent, playing, numbers = rl.PPO(seed=int(random.integers(1000)), learning_rate=0.0), {}, iter(range(10**6))
    with agent.online(gym.spaces.Discrete(2), gym.spaces.Discrete(2)) as live:
        for _ in range(2000):
            seat = random.integers(at_once)
            name, step, cue = playing.pop(seat, None) or (next(numbers), 0, random.integers(2))
            action, ticket = live.act(cue, episode=name if named else None)
            following = random.integers(2)
            live.observe(ticket, float(action == cue), following, terminated=step == 4)
            if step < 4:
                playing[seat] = name, step + 1, following
    rules = {"match": (lambda cue: cue, 5), "always 1": (lambda cue: 1, 2.5), "random": ("random", 2.5)}
    return live.to_log(), [Pair(name, rule, truth, named or at_once == 1) for name, (rule, truth) in rules.items()]


# Masks.


def masks(random, source):
    """The dearest of four actions are not always legal: by chance, by the state, or because each can be used once."""
    pay, length = np.array([0.0, 1.0, 2.0, 4.0]), 5

    def play(policy, episodes):
        level, unused, rows = random.random(episodes), np.ones((episodes, 4), bool), []
        for _ in range(length):
            legal = {"state": level[:, None] > [0, 0, 0.4, 0.7], "history": unused | (pay < 2)}.get(
                source, random.random((episodes, 4)) < [1, 0.8, 0.5, 0.3]
            )
            seen = np.float32(level[:, None])
            seen = {"level": seen, "action_mask": np.int8(legal)} if source == "observation" else seen
            action = policy(seen, legal)
            rows.append((seen, action, pay[action] * (0.5 + level) + random.normal(0, 0.3, episodes), legal))
            level, unused = random.random(episodes), unused & (np.arange(4) != action[:, None])
        return rows

    def uniform(seen, legal):
        return (random.random(legal.shape) * legal).argmax(axis=1)

    def truth(policy):
        return sum(row[2].mean() for row in play(policy, 100_000))

    def joined(parts):
        if isinstance(parts[0], dict):
            return {name: np.concatenate([x[name] for x in parts]) for name in parts[0]}
        return np.concatenate(parts)

    seen, actions, rewards, legal = map(joined, zip(*play(uniform, 1000), strict=True))
    given = {} if source == "observation" else {"action_masks": legal}
    ids, last = np.tile(np.arange(1000), length), np.repeat(np.arange(length), 1000) == length - 1
    log = rl.Log.from_arrays(seen, actions, rewards=rewards, episodes=ids, terminated=last, **given)
    pairs = [
        Pair("random", "random", truth(uniform), True),
        Pair("always 0", lambda _: 0, 0.0, True),
        Pair("always 3, which does nothing where it is illegal", lambda _: 3, truth(lambda _, x: 3 * x[:, 3]), False),
    ]
    if source == "history":
        agent = rl.IQL(seed=0)
        agent.fit(log, 500, verbose=0)
        pairs.append(Pair("IQL", agent, truth(lambda seen, legal: agent.predict(seen, action_mask=legal)), True))
    return log, pairs


# Ordinary logs.


def tutorial(random):
    """The tutorial's shop. The agent learns from 1,500 customers and is judged on 500 others."""

    def start(count, time):
        return {"channel": random.choice(["app", "store"], count), "spend": np.full(count, 20.0)}

    def step(x, action, step, time):
        spend = 10 + 0.5 * x["spend"] + 5 * action * (x["channel"] == "app") + random.normal(0, 2, len(action))
        return x | {"spend": spend}, x["spend"] - 4 * action

    system = System(random, start, step, 10)
    seen, unseen = (system.log(system.table(system.coin(lambda x: 0.3), x), order="step") for x in (1500, 500))
    agent = rl.IQL(seed=0)
    agent.fit(seen, 2000, verbose=0)
    rules = {"always": lambda x: 1, "never": lambda x: 0, "the logging policy": system.tossed(lambda x: 0.3)}
    return unseen, [Pair("IQL", agent, system.truth(lambda x: agent.predict(x)["action"]), True), *system.pairs(rules)]


@functools.cache
def order_rules():
    rules = {level: order_up_to(level) for level in (96, 92, 89, 86, 80, 60)}
    return {level: (rule, true_return(rule, 1000)) for level, rule in rules.items()}


def shop(random, noise):
    log = rl.Log.from_frame(year_of_orders(noise=noise, seed=int(random.integers(1, 10**4))), **ROLES, terminated=False)
    return log, [Pair(f"up to {x}", rule, truth, abs(x - 92) < 2 * noise) for x, (rule, truth) in order_rules().items()]


def sales(random, propensities):
    """A rare reward. The third offer is never made to a customer whose score is below 0."""

    def step(x, offer, step, time):
        return x, 1.0 * (random.random(len(offer)) < 0.15 + 0.1 * np.tanh(x["score"] * (offer - 1) * 2) + 0.03 * offer)

    def logging_policy(x):
        odds = np.stack([np.exp(-x["score"] / 2), 1 + 0 * x["score"], np.exp(x["score"] / 2) * (x["score"] > 0)], 1)
        chances = odds / odds.sum(axis=1, keepdims=True)
        offer = (random.random((len(odds), 1)) > chances.cumsum(axis=1)).sum(axis=1)
        return offer, chances[np.arange(len(odds)), offer]

    system = System(random, lambda count, time: {"score": random.normal(size=count)}, step)
    table = system.table(logging_policy, 20_000)
    rules = {f"always {offer}": lambda x, offer=offer: offer for offer in range(3)}
    rules |= {"best": lambda x: 2 * (x["score"] > 0), "timid": lambda x: 1 + (x["score"] > 1)}
    log = system.log(table, categorical=["action"], propensity="chance" if propensities else None)
    return log, system.pairs(rules, ["always 2"])


def claims(random):
    """Rewards with a heavy tail."""

    def step(x, action, step, time):
        return x, (1 + action * (x["segment"] == "rich")) * random.lognormal(0, 1.5, len(action))

    system = System(random, customers(random, 1).start, step)
    return system.log(system.table(system.coin(lambda x: 0.3), 4000)), system.pairs(offer_rules(system))


def prices(random):
    def step(x, price, step, time):
        return x, price * np.maximum(40 + 8 * x["season"] - 2 * price, 0) + random.normal(0, 30, len(price))

    system = System(random, lambda count, time: {"season": random.uniform(-1, 1, count)}, step)
    table = system.table(lambda x: 8 + x["season"] + random.normal(0, 1, len(x["season"])), 10_000)
    lines = [(6.5, 1), (7, 0.5), (8, 0), (8, 1), (8.5, 2), (9, 1), (9.5, 1.5), (14, 1), (2, 0)]
    rules = {f"{a} + {b} season": lambda x, a=a, b=b: a + b * x["season"] for a, b in lines}
    return system.log(table), system.pairs(rules, ["14 + 1 season", "2 + 0 season"])


def played(random, env_id, logging_policy, episodes, rules, unfair=(), **options):
    def truth(rule):
        env, total = gym.make(env_id, **options), 0.0
        env.reset(seed=0)
        for _ in range(4 * episodes):
            observation, over = env.reset()[0], False
            while not over:
                observation, reward, *ends, _ = env.step(rule(observation))
                total, over = total + reward, any(ends)
        return total / (4 * episodes)

    seed = int(random.integers(10**6))
    log = rl.Log.record(logging_policy, lambda: gym.make(env_id, **options), episodes, seed=seed)
    return log, [Pair(name, rule, truth(rule), name not in unfair) for name, rule in rules.items()]


def blackjack(random):
    rules = {f"stick at {x}": lambda hand, x=x: int(hand[0] < x) for x in (12, 15, 17, 19, 21)}
    return played(random, "Blackjack-v1", lambda _: int(random.integers(2)), 10_000, rules)


def frozen_lake(random):
    rules = {str(x): lambda square, x=x: x[square % len(x)] for x in [(1,), (2,), (1, 2), (0, 2, 1)]}
    return played(random, "FrozenLake-v1", lambda _: int(random.integers(4)), 3000, rules, max_episode_steps=30)


def pendulum(random):
    def brake(gain, noise=0.0):
        return lambda x: np.float32([min(max(-gain * x[2] + noise * random.normal(), -2), 2)])

    rules = {f"gain {x}": brake(x) for x in (0.0, 0.1, 0.2, 0.4, -1.0)} | {"full torque": lambda _: np.float32([2])}
    unfair = ["gain -1.0", "full torque"]
    return played(random, "Pendulum-v1", brake(0.2, 0.7), 300, rules, unfair, max_episode_steps=40)


def cart_pole(random):
    def lean(weight):
        return lambda x: int(x[2] + weight * x[3] > 0)

    def shaky(x):
        return lean(0.1)(x) if random.random() < 0.3 else int(random.integers(2))

    rules = {f"lean {x}": lean(x) for x in (0.0, 0.1, 0.5)} | {"always left": lambda _: 0}
    return played(random, "CartPole-v1", shaky, 400, rules, max_episode_steps=50)


def flips(when):
    return lambda time: np.where(time < when, 2.0, -2.0)


def by_segment(rich, poor):
    return lambda x: np.where(x["segment"] == "rich", rich, poor)


# By kind and name, a function from a random generator to a log and its pairs.
LOGS = {
    "unsupported states": {
        "8% in a tail, fixed rule": lambda r: loans(r, 0.08, "tail", False),
        "1% in a tail, fixed rule, 5 steps": lambda r: loans(r, 0.01, "tail", False, 5),
        "1% in a tail": lambda r: loans(r, 0.01, "tail", True),
        "1% in a band": lambda r: loans(r, 0.01, "band", True),
        "1% in a corner": lambda r: loans(r, 0.01, "corner", True),
        "1% with a label, 5 steps": lambda r: loans(r, 0.01, "label", True, 5),
        "2% behind a slant": lambda r: loans(r, 0.02, "slant", True),
        "1% behind a slant, propensities": lambda r: loans(r, 0.01, "slant", True, propensities=True),
        "states that only the policy reaches": pressure,
    },
    "gaps between actions": {
        "two sides": lambda r: steering(r, "sides"),
        "two sides of a bend, 5 steps": lambda r: steering(r, "bend", 5),
        "a narrow gap": lambda r: steering(r, "narrow"),
        "a list of values": lambda r: steering(r, "list"),
        "a gap in 4% of the states": lambda r: steering(r, "in some states"),
    },
    "propensities": {
        "wrong by segment, 4 steps": lambda r: propensities(r, 4, by_segment(0.6, 0.4), 0.5),
        "a little wrong by segment, 3 steps": lambda r: propensities(r, 3, by_segment(0.53, 0.47), 0.5),
        "wrong by spending": lambda r: propensities(r, 1, lambda x: 0.5 + 0.2 * np.tanh(x["spend"]), 0.5),
        "wrong by action, 3 steps": lambda r: propensities(r, 3, lambda x: 0.55, 0.5),
        "true, 3 steps": lambda r: propensities(r, 3, by_segment(0.6, 0.4)),
        "true and small": lambda r: propensities(r, 1, by_segment(0.95, 0.05)),
    },
    "drift": {
        "a flip halfway": lambda r: drift(r, 1, effect=flips(0.5)),
        "a late flip, 5 steps": lambda r: drift(r, 5, effect=flips(0.93)),
        "gradual": lambda r: drift(r, 1, effect=lambda time: 1 - 0.4 * time),
        "gradual, 3 steps, propensities": lambda r: drift(r, 3, propensities=True, effect=lambda time: 1 - time),
        "in the next state, 10 steps": lambda r: drift(r, 10, carried=lambda time: 1 - 2 * time),
        "a flip, episodes side by side": lambda r: drift(r, 10, side_by_side=True, effect=flips(0.5)),
        "in who comes": lambda r: drift(r, 1, rich=lambda time: 0.4 + 0.2 * time),
        "none": lambda r: drift(r, 1),
        "none, 5 steps": lambda r: drift(r, 5),
    },
    "terminal horizons": {
        "10 steps": lambda r: horizon(r, 10),
        "6 steps and a last bonus": lambda r: horizon(r, 6, bonus=20),
        "4 to 12 steps": lambda r: horizon(r, 12, ends=lambda x, step: (step >= 3) / (12 - step)),
        "12 steps or churn": lambda r: horizon(r, 12, ends=lambda x, step: 0.2 / (1 + np.exp(2 * x["spend"]))),
    },
    "late effects": {"a step later": lambda r: goodwill(r, 0.0), "slowly": lambda r: goodwill(r, 0.8)},
    "masks": {x: functools.partial(masks, source=x) for x in ("history", "observation", "chance", "state")},
    "unknown episodes": {
        "online, interleaved": lambda r: live_loop(r, False, 3),
        **{x: functools.partial(next_states, arrangement=x) for x in ("in sequence", "interleaved", "shuffled")},
        "online, named": lambda r: live_loop(r, True, 10),
        "online, in sequence": lambda r: live_loop(r, False, 1),
    },
    "ordinary logs": {
        "prices": prices,
        "sales": lambda r: sales(r, False),
        "claims": claims,
        "Pendulum": pendulum,
        "CartPole": cart_pole,
        "Blackjack": blackjack,
        "FrozenLake": frozen_lake,
        "sales, propensities": lambda r: sales(r, True),
        "tutorial": tutorial,
        "inventory, noise 3": lambda r: shop(r, 3.0),
        "inventory, noise 6": lambda r: shop(r, 6.0),
    },
}

"""`check_agent`, and its parts. They use an agent only as a user would."""

import copy
import functools
import inspect
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

import tfagents_lite as rl
from tfagents_lite.agents.agent import Agent
from tfagents_lite.testing import probes

OPTIONS: dict[str, Callable[[], dict[str, Any]]] = {
    "memory": lambda: {"memory": "gru", "memory_units": 4},
    "previous_action_reward": lambda: {"memory": "lstm", "memory_units": 4, "previous_action_reward": True},
    "intrinsic": lambda: {"intrinsic": rl.RND(warmup_steps=0)},
    "auxiliary": lambda: {"auxiliary": [rl.RewardPrediction()], "auxiliary_replay": 64},
    "action_mask": lambda: {"action_mask": True},
    "normalize_rewards": lambda: {"normalize_rewards": True},
}
"""The arguments that switch on each option that every agent has, unless it declares otherwise."""
MOST_STEPS, MOST_UPDATES = 500_000, 20_000
"""An agent that has not learnt the cues by either of these fails."""

_NEED_AN_ENV = ("intrinsic", "auxiliary")
_SMALL = {"hidden_units": (8,), "batch_size": 16, "update_epochs": 1, "warmup_steps": 16, "replay_capacity": 256}
_SMALL |= {"rollout_steps": 8, "train_every": 16, "sequence_steps": 4}


def check_agent(agent_class: type[Agent], **arguments: Any) -> None:
    """Raises an AssertionError that names the first check that the agent fails. It takes about half a minute.

    Compiled, the agent must learn to answer cues, give a `value`, and not take a time limit for an ending. With all
    the options that it supports, it must keep to its action space and masks, repeat itself for a seed, load whole,
    train on, and export what it does: also with a `Sequence` in the observation, and with `candidates` if it supports
    those. An agent whose `supports.learns_from` names a log must do all that on a log too.

    Args:
        agent_class: a subclass of `rl.Agent`.
        **arguments: those that it needs, beside its defaults.
    """
    if not (isinstance(agent_class, type) and issubclass(agent_class, Agent)):
        raise TypeError(f"check_agent takes a subclass of rl.Agent, such as rl.PPO, not {agent_class!r}.")
    checks: dict[str, Callable[..., Any]] = {"training, saving and export": check_options, "learning": check_learning}
    checks["lists"] = functools.partial(check_options, has_lists=True)
    for purpose, check in checks.items():
        for source in sources(agent_class):
            try:
                check(agent_class, arguments, source)
            except Exception as error:
                where = "on a log" if source == "log" else "in an env"
                raise AssertionError(f"{agent_class.__name__} fails the check of {purpose} {where}: {error}") from error


def sources(agent_class: type[Agent]) -> list[str]:
    return ["env"] if agent_class.supports.learns_from == "env" else ["log", "env"]


def supported_options(agent_class: type[Agent], source: str = "env") -> list[str]:
    refused = set(agent_class.supports.refuses)
    if not agent_class.supports.takes(Discrete(2)):
        refused.add("action_mask")
    if source == "log":
        refused.update(_NEED_AN_ENV)
    return [option for option in OPTIONS if option not in refused]


def check_learning(
    agent_class: type[Agent], arguments: dict[str, Any], source: str, actions: gym.Space | None = None
) -> Agent:
    """Trains a new agent on that source alone, until it has learnt the cues, and returns it."""
    env = probes.Cue(actions or (Discrete(2) if agent_class.supports.takes(Discrete(2)) else Box(-1, 1, (1,))))
    given = _accepted(agent_class, seed=0, gamma=0.9, append_time=False, demonstrations=env.expert_log())
    agent = agent_class(**given | _on(source, arguments))
    clones = agent_class.supports.learns_from == "log, then env"
    if source == "log":
        data: Any = env.expert_log() if clones else env.random_log()
        least_steps, most_steps = 500, MOST_UPDATES  # On a log, each step is an update.
    else:
        data, least_steps, most_steps = env, 2048, MOST_STEPS
        if clones:  # It must start from a log, so it gets one that leaves all to be learnt in the env.
            agent.fit(env.random_log(), 20, epochs=1, verbose=0)
    while True:
        agent.fit(data, max(least_steps, agent.env_steps // 2), epochs=1, verbose=0, keep="last")
        problem = _what_is_not_learnt(agent, env)
        if not problem:
            return agent
        if agent.env_steps > most_steps or _updates(agent) > MOST_UPDATES:
            raise AssertionError(f"after {agent.env_steps:,} steps {problem}")


def _what_is_not_learnt(agent: Agent, env: probes.Cue) -> str | None:
    estimates, settings = agent.estimates(np.arange(probes.CUES)), agent.settings.as_dict()
    _require("value" in estimates, 'its policy\'s choose gives no estimate named "value".')
    value, gamma = float(np.mean(estimates["value"])), settings["gamma"]
    _require(math.isfinite(value), f"its value is {value}.")
    if (score := env.score(agent.actor())) <= 0.9:
        return f"it answers a cue {score:.0%} right; chance is 50%."
    # An imitator's value is not in the env's units, and to a critic that sees the time the limit is a real ending.
    if "demonstrations" in settings or settings.get("append_time"):
        return None
    if value * (1 - gamma) > 1.5:
        return f"it values endless rewards of 1 at {value:.1f}, though they are worth {1 / (1 - gamma):.1f}."
    # With a smaller discount, what comes after the limit is worth too little to tell.
    worth_until_limit = sum(gamma**step for step in range(env.max_episode_steps))
    if gamma >= 0.9 and value < 1.2 * worth_until_limit:
        return f"it values endless rewards of 1 at {value:.1f}, as if a time limit were an ending."
    return None


def check_options(
    agent_class: type[Agent],
    arguments: dict[str, Any],
    source: str,
    options: list[str] | None = None,
    has_lists: bool = False,
) -> None:
    """Eagerly, since compiling takes longer than these few steps."""
    options = supported_options(agent_class, source) if options is None else options
    actions = Discrete(3, start=-1) if agent_class.supports.takes(Discrete(2)) else Box(100, 200, (2,))
    lists: tuple[str, ...] = ("history",) if has_lists else ()
    if has_lists and agent_class.supports.candidates and isinstance(actions, Discrete):
        lists, arguments = (*lists, "picked"), arguments | {"candidates": "picked"}
        options = [option for option in options if option != "previous_action_reward"]  # No agent takes both.

    def make_env() -> probes.Awkward:
        return probes.Awkward(actions, masked="action_mask" in options, lists=lists)

    def train(agent: Agent, source: str, rounds: int) -> None:
        updates = _updates(agent)
        if source == "log":
            history = agent.fit(log, rounds, epochs=1, verbose=0)
        else:
            history = agent.fit(make_env, 16 * rounds, num_envs=2, epochs=1, verbose=0)
        _require(_updates(agent) > updates, "a fit took no gradient step.")
        _require(np.isfinite(history.history["loss"]).all(), "its loss is not finite.")

    def fitted() -> Agent:
        given = _accepted(agent_class, **_SMALL, seed=0, run_eagerly=True, demonstrations=log)
        for option in options:
            given |= OPTIONS[option]()
        agent = agent_class(**given | copy.deepcopy(_on(source, arguments)))
        for stream in agent.settings.further_streams:
            stream.warmup_steps = 0
        if source == "env" and agent_class.supports.learns_from == "log, then env":
            train(agent, "log", 1)
        train(agent, source, 2)
        return agent

    log = make_env().random_log()
    agent = fitted()
    _require(_same(agent.get_weights(), fitted().get_weights()), "the same seed gave other weights.")
    with tempfile.TemporaryDirectory() as folder:
        agent.save(Path(folder, "agent.keras"), replay=True)
        loaded = rl.load(Path(folder, "agent.keras"), {agent_class.__name__: agent_class})
        _require(_same(agent.get_weights(), loaded.get_weights()), "the loaded agent has other weights.")
        _require(_updates(loaded) == _updates(agent), "the loaded agent has another optimiser.")
        _require(_same(_play(agent, make_env()), _play(loaded, make_env())), "the loaded agent acts differently.")
        agent.export(Path(folder, "export"))  # It checks what it wrote against the agent.
    train(loaded, source, 1)


def _play(agent: Agent, env: gym.Env) -> list[Any]:
    actor, (observation, info), reward, actions = agent.actor(), env.reset(seed=0), 0.0, []
    for _ in range(3):
        actions.append(actor(observation, reward, info.get("action_mask")))
        observation, reward, _, _, info = env.step(actions[-1])  # type: ignore[assignment]
    return actions


def _on(source: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The user's arguments, without those that every agent refuses on that source."""
    return {name: value for name, value in arguments.items() if source == "env" or name not in _NEED_AN_ENV}


def _accepted(agent_class: type[Agent], **arguments: Any) -> dict[str, Any]:
    names = inspect.signature(agent_class).parameters.keys() - agent_class.supports.refuses.keys()
    return {name: value for name, value in arguments.items() if name in names}


def _updates(agent: Agent) -> int:
    return 0 if agent.optimizer is None else int(agent.optimizer.iterations)


def _same(first: Any, second: Any) -> bool:
    first, second = tf.nest.flatten(first), tf.nest.flatten(second)
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)

"""`check_agent`, and its parts."""

import copy
import inspect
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
_SMALL = {"hidden_units": (8,), "batch_size": 16, "update_epochs": 1, "warmup_steps": 16, "replay_capacity": 256}
_MOST_STEPS, _MOST_UPDATES = 500_000, 20_000


def check_agent(agent_class: type[Agent], **arguments: Any) -> None:
    """Raises an AssertionError that names the first check that the agent fails. It takes about half a minute.

    Compiled, the agent must learn to answer a cue, and must not take a time limit for an ending. With all the
    options that it supports, it must keep to its action space and masks, repeat itself for a seed, load whole,
    train on, and export what it does.

    Args:
        agent_class: a subclass of `rl.Agent`.
        **arguments: those that it needs, beside its defaults.
    """
    if not (isinstance(agent_class, type) and issubclass(agent_class, Agent)):
        raise TypeError(f"check_agent takes a subclass of rl.Agent, such as rl.PPO, not {agent_class!r}.")
    for check, purpose in [(check_options, "training, saving and export"), (check_learning, "learning")]:
        try:
            check(agent_class, arguments)
        except Exception as error:
            raise AssertionError(f"{agent_class.__name__} fails the check of {purpose}: {error}") from error


def supported_options(agent_class: type[Agent]) -> list[str]:
    supports = agent_class.supports
    return [x for x in OPTIONS if x not in supports.refuses and (x != "action_mask" or supports.takes(Discrete(2)))]


def check_learning(agent_class: type[Agent], arguments: dict[str, Any]) -> None:
    env = probes.Cue(Discrete(2) if agent_class.supports.takes(Discrete(2)) else Box(-1, 1, (1,)))
    given = _taken(agent_class, seed=0, gamma=0.9, append_time=False)
    if imitates := bool(_taken(agent_class, demonstrations=None)):
        given["demonstrations"] = probes.demonstrations(rl.envs.GymnasiumView(env), env.expert, 50)
    agent = agent_class(**given | arguments)
    if agent_class.supports.learns_from == "log, then env":
        agent.fit(probes.demonstrations(rl.envs.GymnasiumView(env), env.expert, 50), 200, epochs=1, verbose=0)
    # If the limit were an ending, no state would be worth more than this.
    worth_until_limit = sum(agent.settings.gamma**step for step in range(env.max_episode_steps))
    judges_value = not imitates and agent.settings.gamma >= 0.9 and not getattr(agent.settings, "append_time", False)
    while True:
        agent.fit(env, max(2048, agent.env_steps // 2), epochs=1, verbose=0)
        score = agent.evaluate(env, 16, seed=0).mean / env.max_episode_steps
        value = np.mean(agent.estimates([[-1.0], [1.0]]).get("value", np.inf)) if judges_value else np.inf
        if score > 0.9 and value > 1.2 * worth_until_limit:
            return
        if agent.env_steps > _MOST_STEPS or int(agent._learner.optimizer.iterations) > _MOST_UPDATES:
            _require(score > 0.9, f"after {agent.env_steps:,} steps it answers a cue {score:.0%} right; chance is 50%.")
            raise AssertionError(f"it values endless rewards of 1 at {value:.1f}, as if a time limit were an ending.")


def check_options(agent_class: type[Agent], arguments: dict[str, Any], options: list[str] | None = None) -> None:
    """Eagerly, since compiling takes longer than these few steps."""
    options = supported_options(agent_class) if options is None else options
    actions = Discrete(3, start=-1) if agent_class.supports.takes(Discrete(2)) else Box(100, 200, (2,))

    def make_env() -> probes.Awkward:
        return probes.Awkward(actions, masked="action_mask" in options)

    def fitted() -> Agent:
        given = _taken(
            agent_class, **_SMALL, seed=0, run_eagerly=True, rollout_steps=8, train_every=16, sequence_steps=4
        )
        for option in options:
            given |= OPTIONS[option]()
        if _taken(agent_class, demonstrations=None):
            given["demonstrations"] = probes.demonstrations(env := make_env(), env.legal_action, 12)
        agent = agent_class(**given | copy.deepcopy(arguments))
        if agent.settings.intrinsic:
            agent.settings.intrinsic.warmup_steps = 0
        if agent_class.supports.learns_from == "log, then env":
            env = make_env()
            agent.fit(probes.demonstrations(env, env.legal_action, 12), 2, epochs=1, verbose=0)
        losses = agent.fit(make_env, 32, num_envs=2, epochs=1, verbose=0).history["loss"]
        _require(_updates(agent) > 0 and np.isfinite(losses).all(), "it took no gradient step with a finite loss.")
        return agent

    agent = fitted()
    _require(_same(agent.get_weights(), fitted().get_weights()), "the same seed gave other weights.")
    with tempfile.TemporaryDirectory() as folder:
        agent.save(Path(folder, "agent.keras"), replay=True)
        loaded = rl.load(Path(folder, "agent.keras"), {agent_class.__name__: agent_class})
        _require(_same(agent.get_weights(), loaded.get_weights()), "the loaded agent has other weights.")
        _require(_same(_play(agent, make_env()), _play(loaded, make_env())), "the loaded agent acts differently.")
        agent.export(Path(folder, "export"))  # It checks what it wrote against the agent.
    loaded.fit(make_env, 16, num_envs=2, epochs=1, verbose=0)
    _require(_updates(loaded) > _updates(agent), "the loaded agent does not train on.")


def _play(agent: Agent, env: gym.Env) -> list[Any]:
    actor, (observation, info), reward, actions = agent.actor(), env.reset(seed=0), 0.0, []
    for _ in range(3):
        actions.append(actor(observation, reward, info.get("action_mask")))
        observation, reward, _, _, info = env.step(actions[-1])  # type: ignore[assignment]
    return actions


def _taken(agent_class: type[Agent], **arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in inspect.signature(agent_class).parameters}


def _updates(agent: Agent) -> int:
    return int(agent._learner.optimizer.iterations)


def _same(first: Any, second: Any) -> bool:
    return all(map(np.array_equal, tf.nest.flatten(first), tf.nest.flatten(second)))


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)

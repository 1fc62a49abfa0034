"""Every agent in the package, made small. A new agent joins the shared tests by being added to the package."""

import inspect

import gymnasium as gym
import pytest
from gymnasium.spaces import Box, Discrete

import tfagents_lite as rl
from tfagents_lite.testing.agent_checks import sources

_CLASSES = {name: getattr(rl, name) for name in rl.__all__ if name[0].isupper() and name != "Agent"}
EVERY_AGENT = [name for name, kind in _CLASSES.items() if issubclass(kind, rl.Agent)]
AGENTS = [name for name in EVERY_AGENT if getattr(rl, name).supports.learns_from != "log, then env"]
"""Those that can start in an env."""
AGENTS_AND_SOURCES = [(name, source) for name in EVERY_AGENT for source in sources(getattr(rl, name))]
FAMILY_HEADS = ("PPO", "DQN", "SAC")
"""The others share all but their loss with one of these, so most sweeps take them only with --exhaustive."""
SMALL = {
    "hidden_units": (8,),
    "actor_units": (8,),
    "rollout_steps": 16,
    "batch_size": 16,
    "update_epochs": 1,
    "train_every": 8,
    "gradient_steps": 1,
    "warmup_steps": 16,
    "replay_capacity": 256,
}


def swept(name, *values, always=FAMILY_HEADS):
    return pytest.param(*values or [name], marks=[] if name in always else [pytest.mark.exhaustive])


def takes(name, argument):
    kind = getattr(rl, name)
    return argument in inspect.signature(kind).parameters and argument not in kind.supports.refuses


def accepts(name, action_space):
    """Whether the agent is meant to take this action space."""
    return getattr(rl, name).supports.takes(action_space)


def simple_actions(name):
    return Discrete(2) if accepts(name, Discrete(2)) else Box(-1, 1, (1,))


def random_demonstrations(env, steps=24):
    observations, actions, episodes, episode = [], [], [], 0
    observation, info = env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(steps):
        mask = observation.get("action_mask") if isinstance(observation, dict) else info.get("action_mask")
        mask = env.unwrapped.mask if hasattr(env.unwrapped, "mask") else mask
        action = env.action_space.sample() if mask is None else env.action_space.sample(mask)
        observations.append(observation), actions.append(action), episodes.append(episode)
        observation, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            (observation, info), episode = env.reset(), episode + 1
    stack = gym.vector.utils.concatenate
    empty = gym.vector.utils.create_empty_array
    return rl.Log.from_arrays(
        stack(env.observation_space, observations, empty(env.observation_space, steps)),
        stack(env.action_space, actions, empty(env.action_space, steps)),
        episodes=episodes,
    )


def small(name, make_env, **arguments):
    """An unfitted agent that takes a few updates within 64 steps of the env that `make_env` makes."""
    defaults = {key: value for key, value in SMALL.items() if takes(name, key)}
    if takes(name, "train_every"):  # That sets the length of its rollouts.
        del defaults["rollout_steps"]
    arguments = {"seed": 0} | defaults | arguments
    if name == "RANDAL":
        arguments.setdefault("intrinsic", rl.RND(warmup_steps=0))
    if takes(name, "demonstrations"):
        arguments.setdefault("demonstrations", random_demonstrations(make_env()))
    return getattr(rl, name)(**arguments)


def fitted(name, make_env, steps=64, num_envs=2, **arguments):
    """Eager by default, which for so few steps is several times quicker than compiling."""
    agent = small(name, make_env, **{"run_eagerly": SMALL.get("run_eagerly", True)} | arguments)
    agent.fit(make_env, steps, num_envs=num_envs, epochs=1, verbose=0)
    return agent

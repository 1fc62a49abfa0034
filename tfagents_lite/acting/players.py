"""Who can be scored, or seated as an opponent: an agent, random play, or a function."""

import reprlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from gymnasium.spaces import Box, MultiBinary

from tfagents_lite.acting.inference import Inference, Weights
from tfagents_lite.core import spaces
from tfagents_lite.core.trajectory import Nest, PolicyInput
from tfagents_lite.envs.batch import View
from tfagents_lite.envs.games.steppers import Player
from tfagents_lite.reading.numbers import as_numbers


def inference_of(given: Any, verb: str) -> Inference | None:
    """If `given` is an agent."""
    return given.inference(verb) if isinstance(given, keras.Model) and hasattr(given, "inference") else None


def as_player(given: Any, env_spaces: spaces.EnvSpaces, name: str, deterministic: bool = True) -> Player:
    if inference := inference_of(given, "evaluate"):
        inference.policy.env_spaces.check_matches(env_spaces, owner=f"the {name} was built for")
        return AgentPlayer(inference, deterministic)
    if isinstance(given, str) and given == "random":
        return RandomPlayer(env_spaces.action)
    if not callable(given) or isinstance(given, type):
        raise TypeError(
            f'{name} must be an agent, "random", or a function from an observation to an action, not {given!r}.'
        )
    return RulePlayer(given, env_spaces, name)


class AgentPlayer:
    is_yardstick = False
    weights: Weights = ()
    """To play with, in place of the policy's present ones."""

    def __init__(self, inference: Inference, deterministic: bool) -> None:
        self._inference, self._deterministic = inference, deterministic
        self.state_size, self.ever_legal = inference.policy.state_size, inference.ever_legal

    def act(self, view: View, state: np.ndarray, reward: np.ndarray, generator: np.random.Generator) -> Nest:
        mask = view.action_mask if self._inference.policy.mask_size else ()
        inputs = PolicyInput(view.observation, mask, state if self.state_size else (), reward, elapsed=())
        actions, following = self._inference.act(inputs, self._deterministic, generator, self.weights)
        return actions, following if self.state_size else state


class RandomPlayer:
    """Uniform over the legal actions. An open side of a Box is taken to be 2 from the other, as agents take it."""

    state_size = 0

    def __init__(self, space: Any, is_yardstick: bool = False) -> None:
        self._space, self._parts, self.is_yardstick = space, spaces.mask_parts(space), is_yardstick

    def act(self, view: View, state: np.ndarray, reward: np.ndarray, generator: np.random.Generator) -> Nest:
        count, masks, parts = len(reward), view.action_mask, iter(self._parts)

        def draw(leaf: spaces.Leaf) -> np.ndarray:
            space, shape = leaf.space, (count, *leaf.space.shape)
            if isinstance(space, MultiBinary):
                return generator.integers(2, size=shape, dtype=space.dtype)
            if isinstance(space, Box):
                (low, high), is_whole = spaces.finite_bounds(space), space.dtype.kind != "f"
                values = generator.uniform(low, high + is_whole, shape)
                return (np.floor(values) if is_whole else values).astype(space.dtype)
            choices = []
            for size, start in zip(*spaces.categories(space), strict=True):
                legal = True if isinstance(masks, tuple) else masks[:, next(parts)]
                choices.append(start + ((1 + generator.random((count, size))) * legal).argmax(axis=1))
            return np.stack(choices, axis=1).reshape(shape).astype(space.dtype)

        return spaces.map_leaves(draw, self._space), state


class RulePlayer:
    """Numbers are clipped to a Box's bounds, as an agent's are. Any other action outside the space is an error."""

    state_size, is_yardstick = 0, False

    def __init__(self, rule: Callable[[Any], Any], env_spaces: spaces.EnvSpaces, name: str) -> None:
        self._rule, self._spaces, self._name = rule, env_spaces, name

    def act(self, view: View, state: np.ndarray, reward: np.ndarray, generator: np.random.Generator) -> Nest:
        answers = list(map(self._rule, spaces.rows(self._spaces.observation, view.observation)))
        actions = spaces.map_leaves(lambda leaf: np.stack([self._read(leaf, x) for x in answers]), self._spaces.action)
        if self._spaces.game and not isinstance(view.action_mask, tuple):  # A game would only score it as a loss.
            legal = spaces.are_legal(self._spaces.action, actions, view.action_mask)
            if not legal.all():
                raise ValueError(f"The {self._name} gave {answers[legal.argmin()]!r}, which the action mask forbids.")
        return actions, state

    def _read(self, leaf: spaces.Leaf, answer: Any) -> np.ndarray:
        space = leaf.space
        try:
            value = as_numbers(leaf.pick(answer))
        except (KeyError, IndexError, TypeError):
            value = None
        if value is not None and value.size == np.prod(space.shape) and np.isfinite(value).all():
            value = value.reshape(space.shape)
            value = value.clip(space.low, space.high) if isinstance(space, Box) else value
            action = np.asarray(value.astype(space.dtype))
            if space.dtype.kind == "f" or ((action == value).all() and space.contains(action)):
                return action
        raise ValueError(f"The {self._name} gave {reprlib.repr(answer)}, which is not in {self._spaces.action}.")

"""Who can be scored, or seated as an opponent: an agent, random play, or a function."""

import reprlib
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from gymnasium.spaces import Box, MultiBinary

from tfagents_lite.acting.inference import Inference, Weights
from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.lists import Path, check_candidates, path_of
from tfagents_lite.core.trajectory import Nest, PolicyInput
from tfagents_lite.envs.batch import View
from tfagents_lite.envs.games.steppers import Player
from tfagents_lite.reading.numbers import as_numbers


def inference_of(given: Any, verb: str) -> Inference | None:
    """If `given` is an agent."""
    return given.inference(verb) if isinstance(given, keras.Model) and hasattr(given, "inference") else None


def shared_candidates(name: str, given: Any, players: Iterable[Any]) -> Path | None:
    """Where the list is that the actions pick from: as the argument `name` says, or else the agents among `players`."""
    names = [check_candidates(name, given)]
    names += [x.settings.candidates for x in players if isinstance(x, keras.Model) and hasattr(x, "inference")]
    paths = {path_of(x): x for x in names if x is not None}
    if len(paths) > 1:
        raise ValueError(
            f"An env's action picks from one list, but these are named as candidates: {[*paths.values()]}."
        )
    return next(iter(paths), None)


def as_player(given: Any, env_spaces: EnvSpaces, name: str, deterministic: bool = True) -> Player:
    if inference := inference_of(given, "evaluate"):
        ours = inference.policy.env_spaces
        ours.check_matches(env_spaces.with_roles(None, ()), owner=f"the {name} was built for")
        _check_item_dtypes(ours, env_spaces, name)
        return AgentPlayer(inference, deterministic)
    if isinstance(given, str) and given == "random":
        return RandomPlayer(env_spaces)
    if not callable(given) or isinstance(given, type):
        raise TypeError(
            f'{name} must be an agent, "random", or a function from an observation to an action, not {given!r}.'
        )
    return RulePlayer(given, env_spaces, name)


def _check_item_dtypes(ours: EnvSpaces, theirs: EnvSpaces, name: str) -> None:
    """All players are shown the same bytes, and in another dtype those would be other numbers."""
    for own, other in zip(spaces.leaves(ours.observation), spaces.leaves(theirs.observation), strict=True):
        if own.is_list and [x.record for x in own.space.tables] != [x.record for x in other.space.tables]:
            raise ValueError(
                f"The {name} learnt from {own.name('observation')} as {own.space}, so it cannot play where that is "
                f"{other.space}: the items' dtypes must be the same."
            )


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

    def __init__(self, env_spaces: EnvSpaces, is_yardstick: bool = False) -> None:
        self._spaces, self._parts, self.is_yardstick = env_spaces, spaces.mask_parts(env_spaces.action), is_yardstick

    def act(self, view: View, state: np.ndarray, reward: np.ndarray, generator: np.random.Generator) -> Nest:
        if self._spaces.picks:
            return self._pick(view, generator), state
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

        return spaces.map_leaves(draw, self._spaces.action), state

    def _pick(self, view: View, generator: np.random.Generator) -> np.ndarray:
        """Different candidates, one after the other."""
        space, picks, lengths = (
            self._spaces.action,
            self._spaces.picks,
            self._spaces.lists[-1].lengths(view.observation),
        )
        count, width = len(lengths), lengths.max(initial=1)
        legal = np.tile(np.arange(width) < lengths[:, None, None], (1, picks, 1))
        if not isinstance(view.action_mask, tuple):
            legal &= view.action_mask.reshape(count, picks, -1)[:, :, :width]
        places = np.zeros((count, picks), np.int64)
        for turn in range(picks):
            places[:, turn] = ((1 + generator.random((count, width))) * legal[:, turn]).argmax(axis=1)
            legal[np.arange(count), :, places[:, turn]] = False
        return (places.reshape(count, *space.shape) + space.start).astype(space.dtype)


class RulePlayer:
    """Numbers are clipped to a Box's bounds, as an agent's are. Any other action outside the space is an error."""

    state_size, is_yardstick = 0, False

    def __init__(self, rule: Callable[[Any], Any], env_spaces: EnvSpaces, name: str) -> None:
        self._rule, self._spaces, self._name = rule, env_spaces, name

    def act(self, view: View, state: np.ndarray, reward: np.ndarray, generator: np.random.Generator) -> Nest:
        observations = spaces.rows(self._spaces.observation, view.observation)
        if self._spaces.picks:
            answers = list(map(self._pick, observations, self._spaces.lists[-1].lengths(view.observation)))
        else:
            answers = list(map(self._rule, observations))
        actions = spaces.map_leaves(lambda leaf: np.stack([self._read(leaf, x) for x in answers]), self._spaces.action)
        if self._spaces.game and not isinstance(view.action_mask, tuple):  # A game would only score it as a loss.
            legal = spaces.are_legal(self._spaces.action, actions, view.action_mask)
            if self._spaces.picks:
                legal |= self._spaces.lists[-1].lengths(view.observation) < self._spaces.picks
            if not legal.all():
                raise ValueError(f"The {self._name} gave {answers[legal.argmin()]!r}, which the action mask forbids.")
        return actions, state

    def _pick(self, observation: Any, length: int) -> Any:
        space = self._spaces.action
        if length < self._spaces.picks:  # The reader allows that only where no action is taken.
            return space.start
        answer = self._rule(observation)
        places = np.ravel(self._read(spaces.Leaf((), space), answer) - space.start)
        if places.max() >= length:
            name = self._spaces.lists[-1].name("observation")
            raise ValueError(f"The {self._name} gave {answer!r}, past the end of the {length} items of {name}.")
        if len(set(places)) < len(places):
            raise ValueError(f"The {self._name} gave {answer!r}, but the items of a slate must be different ones.")
        return answer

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

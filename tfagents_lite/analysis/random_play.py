"""What random play shows of an env."""

import copy
import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.envs.batch import Outcome
from tfagents_lite.envs.steppers import Stepper
from tfagents_lite.runners.players import RandomPlayer
from tfagents_lite.trajectory import Nest

_HOLDS = (1, 4, 1, 32)
"""In turn, an episode's actions last for about so many steps. Dithering alone never builds up speed."""
_PROBE_STEPS, _PROBE_SECONDS = 300, 0.3


class RandomPlay:
    """Plays one env, and keeps running figures.

    Attributes:
        lowest: with `highest`, the extremes of each leaf of the observation.
        episodes: the return, the length and `terminated` of each.
    """

    def __init__(self, envs: Stepper, seed: int) -> None:
        self.envs, self._generator = envs, np.random.default_rng([seed, 1])
        self._player, self.leaves = RandomPlayer(envs.env_spaces.action), spaces.leaves(envs.env_spaces.observation)
        self.rewards: list[float] = []
        self.episodes: list[tuple[float, int, bool]] = []
        self.seconds, self.uses_masks, self._first = 0.0, False, 0
        self._view = envs.reset(seed)
        self.lowest = self.highest = [np.array(leaf.pick(self._view.observation)[0], float) for leaf in self.leaves]

    def play(self, steps: int, seconds: float) -> None:
        deadline, action = time.perf_counter() + seconds, None
        for _ in itertools.takewhile(lambda _: time.perf_counter() < deadline, range(steps)):
            is_masked = not np.all(self._view.action_mask)
            if action is None or is_masked or self._generator.random() * _HOLDS[len(self.episodes) % len(_HOLDS)] < 1:
                action = self._draw(self._view, self._generator)
            given, started = copy.deepcopy(action), time.perf_counter()
            outcome = self.envs.step(given)
            self.seconds, self.uses_masks = self.seconds + time.perf_counter() - started, self.uses_masks or is_masked
            self._note(outcome)

    def probe(self, seed: int, noise: int, changed: tuple[Any, int] | None = None) -> list[Any]:
        """The start of one episode, under the actions that `noise` seeds. The part `changed` gets others."""
        view, generators = self.envs.reset(seed), [np.random.default_rng([noise, x]) for x in range(2)]
        seen, affordable = [view.observation], int(_PROBE_SECONDS * len(self.rewards) / self.seconds)
        for _ in range(min(max(affordable, 5), _PROBE_STEPS)):
            action, other = (self._draw(view, generator) for generator in generators)
            if changed:
                changed[0].pick(action).flat[changed[1]] = changed[0].pick(other).flat[changed[1]]
            outcome = self.envs.step(action, hold_after_end=True)
            view = outcome.next
            seen += [view.observation, outcome.reward]
            if outcome.terminated[0] or outcome.truncated[0]:
                break
        return [array.tobytes() for array in tf.nest.flatten(seen)]

    def action_parts(self) -> Iterator[tuple[spaces.Leaf, int]]:
        """Those that have more than one value."""
        for leaf in spaces.leaves(self.envs.env_spaces.action):
            space = leaf.space
            sizes = spaces.categories(space)[0] if spaces.mask_size(space) else np.full(space.shape, 2).ravel()
            varies = np.ravel(space.high > space.low) if hasattr(space, "low") else sizes > 1
            yield from ((leaf, index) for index in np.flatnonzero(varies).tolist())

    def _draw(self, view: Any, generator: np.random.Generator) -> Nest:
        return self._player.act(view, np.zeros((1, 0)), np.zeros(1), generator)[0]

    def _note(self, outcome: Outcome) -> None:
        self._view = outcome.next
        self.rewards.append(float(outcome.reward[0]))
        # No action follows an ending, so what it shows may be anything.
        shown = [
            leaf.pick((outcome.next if outcome.terminated[0] else outcome.final).observation)[0] for leaf in self.leaves
        ]
        self.lowest, self.highest = (
            list(map(np.minimum, self.lowest, shown)),
            list(map(np.maximum, self.highest, shown)),
        )
        if outcome.terminated[0] or outcome.truncated[0]:
            own, self._first = self.rewards[self._first :], len(self.rewards)
            self.episodes.append((sum(own), len(own), bool(outcome.terminated[0])))

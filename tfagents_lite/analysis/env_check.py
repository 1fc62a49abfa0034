"""`check_env`: what would hurt learning, found by random play."""

import copy
import dataclasses
import functools
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Discrete
from gymnasium.utils import env_checker

from tfagents_lite import checks
from tfagents_lite.acting.players import RandomPlayer
from tfagents_lite.analysis import env_lists, readable
from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.lists import check_candidates, check_sets
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.envs.batch import Outcome
from tfagents_lite.envs.graph_env import GraphEnv, GymnasiumView
from tfagents_lite.envs.host.normalizing_wrappers import keeper_among
from tfagents_lite.envs.host.steppers import EnvList, layers_of, spaces_of
from tfagents_lite.envs.ids import find_spec

STEPS, SECONDS, MOST_ROUNDS = 5000, 5.0, 12
"""Of one round of play. Further rounds are played only while something has never been seen to happen."""
_FEW_FEATURES, _MOST_PARTS, _PROBES, _SLOW = 20, 32, 12, 500
_FIT_STEPS = 100_000
_HOLDS = (1, 4, 1, 32)
"""In turn, an episode's actions last for about so many steps. New noise at every step would never build up speed."""
_PROBE_STEPS, _PROBE_SECONDS = 300, 0.3


@dataclasses.dataclass(frozen=True)
class EnvReport:
    """The result of `rl.check_env`. It prints as a report.

    Attributes:
        problems: a sentence for each thing that would hurt learning. It is empty for a sound env.
        notes: what is worth knowing, and may be intended.
        steps_per_second: of the env alone.
        suggestion: an agent to start with, as Python.
    """

    problems: list[str]
    notes: list[str] = dataclasses.field(default_factory=list)
    steps_per_second: float | None = None
    suggestion: str | None = None

    def __str__(self) -> str:
        lines = [f"Problem: {problem}" for problem in self.problems] or ["No problems found."]
        return "\n".join(lines + self.notes + ([f"Start with {self.suggestion}."] if self.suggestion else []))


def check_env(env: Any, *, seed: int = 0, candidates: Any = None, sets: Any = ()) -> EnvReport:
    """Runs Gymnasium's own checker, then plays at random for a few seconds, or up to a minute where it is in doubt.

    Args:
        env: a Gymnasium id, a `gymnasium.Env`, a `GraphEnv`, or a function that makes one.
        seed: of the episodes and the actions.
        candidates: as for an agent. Without it, each list that the action could pick from is tried.
        sets: as for an agent.
    """
    seed = checks.integer(0)("seed", seed)
    candidates, sets = check_candidates("candidates", candidates), check_sets("sets", sets)
    with ExitStack() as cleanup:
        made = _made(env, cleanup)
        try:
            env_spaces = spaces_of(made)
        except (TypeError, ValueError) as error:
            return EnvReport([*_gymnasiums_complaints(made, False), f"The env cannot be played. {_sentence(error)}"])
        env_spaces = env_spaces.with_roles(candidates, sets)
        problems = list(_gymnasiums_complaints(made, bool(env_spaces.lists)))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            report = _best_report(made, env_spaces, seed)
    if keeper := keeper_among(layers_of(made)):
        problems.append(f"The env is wrapped in {keeper}: remove that, since an agent normalises by itself.")
    problems += [str(x.message) for x in caught if "tfagents_lite" in x.filename]
    return dataclasses.replace(report, problems=list(dict.fromkeys(problems + report.problems)))


def _made(env: Any, cleanup: ExitStack) -> gym.Env:
    is_ours = isinstance(env, str) or (callable(env) and not isinstance(env, gym.Env))
    if is_ours:
        env = gym.make(find_spec(env), disable_env_checker=True) if isinstance(env, str) else env()
    env = GymnasiumView(env) if isinstance(env, GraphEnv) else env
    if not isinstance(env, gym.Env):
        raise TypeError(f"check_env takes one Gymnasium env, an id, or a function that makes one, not {env!r}.")
    return cleanup.enter_context(env) if is_ours else env


def _best_report(env: gym.Env, told: EnvSpaces, seed: int) -> EnvReport:
    """Of the guess at `candidates` that has the fewest problems, and then the longest list; or else of no guess."""
    reports: list[tuple[int, int, EnvReport]] = []
    failures: dict[str, str] = {}
    for env_spaces in [*([] if told.picks else env_lists.guesses(told)), told]:
        is_guess = env_spaces is not told
        if not is_guess and any(not report.problems for *_, report in reports):
            break
        try:
            with closing(EnvList([env], masked=True, owned=False)) as envs:
                envs.read_as(env_spaces)
                envs.needs_masks = False
                report = _report(play := _RandomPlay(envs, seed), seed, is_guess)
            reports.append((len(report.problems), -max(play.lengths[-1]) if is_guess else 0, report))
        except Exception as error:
            failures[env_lists.arguments(env_spaces)[0] if is_guess else ""] = _sentence(error)
    own = failures.pop("", None)
    if not reports:
        tried = [f"With {guess}: {why.rstrip('.')}. " for guess, why in failures.items() if why != own]
        return EnvReport([f"The env cannot be played. {''.join(tried)}{'Without: ' if tried else ''}{own}"])
    _, longest, report = min(reports, key=lambda entry: entry[:2])
    refused = [f"If the action is a place in a list, {x} would be refused. {why}" for x, why in failures.items()]
    return report if longest else dataclasses.replace(report, notes=report.notes + refused)


def _sentence(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _gymnasiums_complaints(env: gym.Env, has_lists: bool) -> Iterator[str]:
    """Only its errors: its warnings are about style, or about what random play finds too."""
    try:
        with warnings.catch_warnings(action="ignore"):
            env_checker.check_env(env, skip_render_check=True, skip_close_check=True)
    except Exception as error:
        # Its random actions know nothing of masks, nor of where a list ends.
        if has_lists and any(frame.name == "step" for frame in traceback.extract_tb(error.__traceback__)):
            return
        if not (env.has_wrapper_attr("action_masks") or _shows_a_mask(env)):
            yield f"Gymnasium's checker says: {(str(error).strip() or repr(error)).rstrip('.')}."


def _shows_a_mask(env: gym.Env) -> bool:
    try:
        return any(spaces.MASK_KEY in part for part in env.reset(seed=0) if isinstance(part, dict))
    except Exception:
        return False


class _RandomPlay:
    """Plays one env, and keeps running figures.

    Attributes:
        lowest: with `highest`, the extremes of each of the observation's `parts`.
        lengths: those that each list has had.
        episodes: the return, the length and `terminated` of each.
    """

    def __init__(self, envs: EnvList, seed: int) -> None:
        self.envs, self._generator = envs, np.random.default_rng([seed, 1])
        self.env_spaces, self._player = envs.env_spaces, RandomPlayer(envs.env_spaces)
        self.parts = list(env_lists.parts_of(self.env_spaces.observation))
        self.rewards: list[float] = []
        self.episodes: list[tuple[float, int, bool]] = []
        self.seconds, self.uses_masks, self._first = 0.0, False, 0
        self._view = envs.reset(seed)
        self.lowest, self.highest = ([np.full(x.space.shape, side) for x in self.parts] for side in (np.inf, -np.inf))
        self.lengths: list[set[int]] = [set() for _ in self.env_spaces.lists]
        self._see(self._view.observation)

    def play_a_round(self) -> None:
        deadline, action = time.perf_counter() + SECONDS, None
        for _ in range(STEPS):
            if time.perf_counter() >= deadline:
                break
            is_masked, hold = self._is_masked(), _HOLDS[len(self.episodes) % len(_HOLDS)]
            if action is None or is_masked or self.env_spaces.picks or self._generator.random() * hold < 1:
                action = self._draw(self._view, self._generator)
            given, started = copy.deepcopy(action), time.perf_counter()
            outcome = self.envs.step(given)
            self.seconds, self.uses_masks = self.seconds + time.perf_counter() - started, self.uses_masks or is_masked
            self._note(outcome)

    def probe(self, seed: int, changed: tuple[Any, int] | None = None) -> list[Any]:
        """The start of one episode, under seeded actions. The component `changed` gets other values."""
        view, generators = self.envs.reset(seed), [np.random.default_rng([seed, x]) for x in range(2)]
        seen, affordable = [view.observation], int(_PROBE_SECONDS * len(self.rewards) / self.seconds)
        for _ in range(min(max(affordable, 5), _PROBE_STEPS)):
            action, other = (self._draw(view, generator) for generator in generators)
            if changed and self.env_spaces.picks:  # One pick of another slate could repeat an item.
                action = other
            elif changed:
                changed[0].pick(action).flat[changed[1]] = changed[0].pick(other).flat[changed[1]]
            outcome = self.envs.step(action, hold_after_end=True)
            view = outcome.next
            seen += [view.observation, outcome.reward]
            if outcome.terminated[0] or outcome.truncated[0]:
                break
        return [x.tolist() if x.dtype == object else x.tobytes() for x in tf.nest.flatten(seen)]

    def _is_masked(self) -> bool:
        (observation, mask), picks = self._view, self.env_spaces.picks
        if picks:  # The places past a list's end are closed in any case.
            return bool(mask.sum() < picks * self.env_spaces.lists[-1].lengths(observation)[0])
        return not np.all(mask)

    def _see(self, observation: Nest) -> None:
        for index, part in enumerate(self.parts):
            if len(values := part.values(observation)):
                self.lowest[index] = np.minimum(self.lowest[index], values.min(axis=0))
                self.highest[index] = np.maximum(self.highest[index], values.max(axis=0))
        for leaf, seen in zip(self.env_spaces.lists, self.lengths, strict=True):
            seen.add(int(leaf.lengths(observation)[0]))

    def _draw(self, view: Any, generator: np.random.Generator) -> Nest:
        return self._player.act(view, np.zeros((1, 0)), np.zeros(1), generator)[0]

    def _note(self, outcome: Outcome) -> None:
        self._view = outcome.next
        self.rewards.append(float(outcome.reward[0]))
        # No action follows an ending, so its observation may be anything.
        self._see((outcome.next if outcome.terminated[0] else outcome.final).observation)
        if outcome.terminated[0] or outcome.truncated[0]:
            own, self._first = self.rewards[self._first :], len(self.rewards)
            self.episodes.append((sum(own), len(own), bool(outcome.terminated[0])))


def _report(play: _RandomPlay, seed: int, is_guess: bool) -> EnvReport:
    for _ in range(MOST_ROUNDS):
        play.play_a_round()
        if not (unseen := [*_of_rewards(play), *_of_constants(play)]):
            break
    speed = len(play.rewards) / play.seconds
    problems = [*unseen, *_of_bounds(play), *_of_dim_screens(play), *_of_cause_and_effect(play, seed)]
    notes = [*_notes(play, speed), *env_lists.notes(play.env_spaces, play.lengths, is_guess)]
    return EnvReport(problems, notes, speed, _suggestion(play, speed))


def _of_rewards(play: _RandomPlay) -> Iterator[str]:
    rewards, played = np.array(play.rewards), f"in {len(play.rewards):,} random steps"
    if not play.episodes:
        yield f"No episode ended {played}, so there is no return to log or score: add a gymnasium.wrappers.TimeLimit."
    lengths_vary = len({length for _, length, _ in play.episodes}) > 1
    if not rewards.any():
        yield f"No reward came {played}. If it is only rare, pay for progress too, or try intrinsic=rl.RND()."
    elif rewards.min() == rewards.max() and not lengths_vary:
        yield f"The reward never varies: it was {rewards[0]:g} {played}, so no policy is better than another."
    elif abs(rewards.mean()) > 1000 * rewards.std() and not lengths_vary:
        yield f"Rewards vary by only {rewards.std():.3g} around {rewards.mean():.6g}: subtract the constant."


def _of_constants(play: _RandomPlay) -> Iterator[str]:
    """Features that never change. A picture or a long vector usually has some, and a bandit needs no observation."""
    if {length for _, length, _ in play.episodes} == {1} and len(play.parts) == 1 == play.lowest[0].size:
        return
    lists = list(zip(play.env_spaces.lists, play.lengths, strict=True))
    yield from (f"{leaf.name('observation')} is always empty: is it ever filled?" for leaf, x in lists if x == {0})
    for part, lowest, highest in zip(play.parts, play.lowest, play.highest, strict=True):
        name, path = part.name, part.leaf.path
        holder, lengths = next(((x, seen) for x, seen in lists if x.path == path[: len(x.path)]), (None, ()))
        if holder and holder.rows and len(play.parts) > 1:  # A catalogue may stay as it is, if its rows differ.
            name, lowest, highest = f"{name}[i]", lowest.min(axis=0), highest.max(axis=0)
        constant = np.asarray(lowest == highest)
        # Items that are all alike still tell by their number, or by their edges.
        are_blank = constant.all() and holder and (len(lengths) > 1 or holder.space.is_graph)
        is_alone = sum((x.leaf.path, x.table) == (path, part.table) for x in play.parts) == 1
        if path[:1] == (spaces.MASK_KEY,) or not constant.any() or (are_blank and is_alone):
            continue
        if constant.all() or (constant.size <= _FEW_FEATURES and constant.ndim == 1):
            where = "" if constant.all() else str(np.flatnonzero(constant).tolist())
            yield f"{name}{where} is constant, so it tells the agent nothing: is it ever updated?"


def _of_bounds(play: _RandomPlay) -> Iterator[str]:
    for part, lowest, highest in zip(play.parts, play.lowest, play.highest, strict=True):
        if isinstance(space := part.space, Box) and (outside := (lowest < space.low) | (highest > space.high)).any():
            index = np.unravel_index(np.argmax(outside), space.shape)
            yield (
                f"{part.name}{[int(x) for x in index] or ''} ranged from {lowest[index]:.4g} to "
                f"{highest[index]:.4g}, outside its bounds of {space.low[index]:g} to {space.high[index]:g}."
            )


def _of_dim_screens(play: _RandomPlay) -> Iterator[str]:
    """One frame at too small a scale looks like a dark one, so only a whole play can tell."""
    for part, lowest, highest in zip(play.parts, play.lowest, play.highest, strict=True):
        if spaces.has_pixels(space := part.space) and 0 < 100 * max(highest.max(), -lowest.min()) < space.high.max():
            yield (
                f"{part.name} only ranged from {lowest.min():.4g} to {highest.max():.4g}, but is scaled by its bounds "
                f"of {space.low.min():g} to {space.high.max():g}, so it looks black: declare its true bounds."
            )


def _of_cause_and_effect(play: _RandomPlay, seed: int) -> Iterator[str]:
    seeds = range(seed, seed + _PROBES)
    if any(play.probe(x) != play.probe(x) for x in seeds[:3]):
        yield (
            "The env ignores its seed: the same seed and actions gave other steps, so no two policies can be scored on "
            "the same episodes. Call super().reset(seed=seed), draw only from self.np_random, and reset all state."
        )
        return
    parts = []
    for leaf in spaces.leaves(play.env_spaces.action):
        low, high = spaces.value_range(leaf.space)
        parts += [(leaf, index) for index in np.flatnonzero(high > low).tolist()]
    parts, usual = parts[: 1 if play.env_spaces.picks else _MOST_PARTS], functools.cache(play.probe)
    idle = [part for part in parts if all(play.probe(x, part) == usual(x) for x in seeds)]
    if idle:
        names = [leaf.name("action") + (f"[{index}]" if np.prod(leaf.space.shape) > 1 else "") for leaf, index in idle]
        subject = "The actions have" if len(idle) == len(parts) else f"{', '.join(names)} has"
        yield f"{subject} no effect on the observations or the rewards."


def _notes(play: _RandomPlay, speed: float) -> Iterator[str]:
    if play.episodes:
        returns, lengths, endings = np.array(play.episodes).T
        yield f"Random play earns about {readable(returns.mean())} in episodes of {lengths.mean():,.0f} steps."
        if endings.all() and len(lengths) > 4 and lengths.min() == lengths.max() > 1:
            yield (
                f"Every episode is terminated at step {lengths[0]:.0f}. If that is a time limit which the observation "
                "does not show, return it as truncated."
            )
    seconds = _FIT_STEPS / speed
    length, unit = (1, "s") if seconds < 120 else (60, "min") if seconds < 7200 else (3600, "h")
    taken = f"{seconds / length:.0f} {unit}"
    yield f"The env takes {speed:,.0f} steps a second, so a fit of {_FIT_STEPS:,} steps spends {taken} in it."


def _suggestion(play: _RandomPlay, speed: float) -> str:
    env_spaces = play.env_spaces
    options = env_lists.arguments(env_spaces) + (["action_mask=True"] if play.uses_masks else [])
    is_choice = env_spaces.picks or isinstance(env_spaces.action, Discrete)
    if is_choice and {length for _, length, _ in play.episodes} == {1}:
        return f"rl.Bandit({', '.join(options)})"
    is_box = all(isinstance(leaf.space, Box) for leaf in spaces.leaves(env_spaces.action))
    with_replay = "DQN" if isinstance(env_spaces.action, Discrete) else "SAC" if is_box else None
    if with_replay and env_spaces.has_goals and play.envs.method("compute_reward"):
        return f"rl.{with_replay}({', '.join([*options, 'hindsight=' + repr('future')])})"
    if np.count_nonzero(play.rewards) < len(play.rewards) / 5000:
        options.append("intrinsic=rl.RND()")
    # A replay needs fewer steps, but more computing for each.
    return f"rl.{with_replay if with_replay and speed < _SLOW else 'PPO'}({', '.join(options)})"

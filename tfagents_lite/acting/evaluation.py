"""Plays whole episodes, to score a policy or to record it."""

import math
import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.acting.inference import Inference
from tfagents_lite.acting.players import AgentPlayer, as_player, inference_of, shared_candidates
from tfagents_lite.core.constraints import Limit
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import concatenate
from tfagents_lite.envs.batch import View
from tfagents_lite.envs.column_view import in_columns
from tfagents_lite.envs.games.steppers import Games, OneSeat, Player
from tfagents_lite.envs.host import info_metrics as metrics
from tfagents_lite.envs.host.info_metrics import STRAYED
from tfagents_lite.envs.host.normalizing_wrappers import refuse_scaled_rewards
from tfagents_lite.envs.host.steppers import Stepper
from tfagents_lite.envs.opening import cut_short, first_seed, open_stepper
from tfagents_lite.models.policy import Policy
from tfagents_lite.system import limits

MOST_STRAYED = 0.05


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        returns: the raw return of each episode. Where the policy plays every seat of a game, the players' mean.
        lengths: the steps of each episode.
        capped: how many were cut at `max_steps`.
        info: for each of `info_metrics` and of an agent's `constraints`, one number for each episode.
        limits: those constraints.
    """

    returns: np.ndarray
    lengths: np.ndarray
    capped: int = 0
    info: dict[str, np.ndarray] = field(default_factory=dict)
    limits: dict[str, Limit] = field(default_factory=dict)

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())

    @property
    def success_rate(self) -> float | None:
        """The share of the episodes that ended with `is_success` in their info, if the env gives that."""
        return float(np.nan_to_num(self.info["success_rate"]).mean()) if "success_rate" in self.info else None

    @property
    def strayed(self) -> float | None:
        """In a learnt simulator, the share of the steps that its log does not support."""
        return float(np.average(np.nan_to_num(self.info[STRAYED]), 0, self.lengths)) if STRAYED in self.info else None

    def info_means(self) -> dict[str, float]:
        means = {name: _mean(values) for name, values in self.info.items()}
        return means | ({} if self.success_rate is None else {"success_rate": self.success_rate})

    def info_text(self, digits: int) -> str:
        """Each mean after a comma, and beside its limit if it has one."""
        return "".join(
            f", {name} {self.limits[name].beside(mean) if name in self.limits else f'{mean:.{digits}g}'}"
            for name, mean in self.info_means().items()
        )

    def __repr__(self) -> str:
        capped = f", {self.capped} cut at max_steps" if self.capped else ""
        figures = self.info_text(3)
        return f"Evaluation({self.mean:.2f} +/- {self.std:.2f} over {len(self.returns)} episodes{capped}{figures})"


def evaluate(
    policy: Any,
    env: Any,
    episodes: int = 10,
    *,
    seed: int | None = None,
    deterministic: bool = True,
    max_steps: int | None = None,
    info_metrics: Any = None,
    opponent: Any = None,
    candidates: Any = None,
) -> Evaluation:
    """Plays whole episodes and returns their raw scores. The same seed gives every policy the same episodes.

    Args:
        policy: an agent, "random", or a function from an observation to an action.
        env: as for `fit`. An id always means Gymnasium's own env here, never its in-graph twin.
        episodes: how many to play.
        seed: chooses the episodes. Another seed gives other ones.
        deterministic: whether an agent acts greedily.
        max_steps: an episode is cut here, with a warning. By default that is after 27,000 steps, or the env's own time
            limit if that is longer.
        info_metrics: keys of the env's info, or a dict from each to "last", "sum", "mean" or "max".
        opponent: in a game, who takes the other seats: "random", an agent or a function. The policy takes each seat
            in turn. By default a turn-based game is against "random", and in a parallel one it takes all seats.
        candidates: the list that the action picks from, named as for an agent. "random" then picks different items
            of it, and a function's picks are checked. By default it is that of an agent who plays.
    """
    inference = inference_of(policy, "evaluate")
    networks = inference.policy if inference else None
    episodes = limits.episodes("episodes", episodes)
    max_steps = checks.optional(checks.integer())("max_steps", max_steps)
    seed, deterministic = checks.optional(checks.integer(0))("seed", seed), checks.flag("deterministic", deterministic)
    env = in_columns(env, inference.columns) if inference else env
    # A function may remember its last step, so it plays one episode at a time.
    has_rule = any(callable(x) and not inference_of(x, "evaluate") for x in (policy, opponent))
    count = 1 if has_rule else min(episodes, 10)
    candidates, wanted = shared_candidates("candidates", candidates, [policy, opponent]), metrics.check(info_metrics)
    constraints = (policy.settings.constraints if inference else None) or {}
    wanted = {key: x.per_episode for key, x in constraints.items()} | wanted
    held_to = {key: x for key, x in constraints.items() if wanted[key] == x.per_episode}
    with closing(open_envs(networks, env, count, wanted, opponent, candidates=candidates)) as envs:
        refuse_scaled_rewards(envs.layers(), "The env")
        player = as_player(policy, envs.env_spaces, "policy", deterministic)
        try:
            return replace(play(player, envs, episodes, seed, max_steps), limits=held_to)
        except Exception as error:
            if isinstance(policy, str) and candidates is None and envs.env_spaces.lists:
                error.add_note('If the action picks from a list, "random" must be told which: pass candidates=...')
            raise


def record(
    policy: Any, env: Any, episodes: int, seed: int | None, deterministic: bool, max_steps: int | None
) -> tuple[EnvSpaces, dict[str, Any]]:
    """The env's spaces, and the arrays of a `Log`. A seed gives the episodes that it gives in `evaluate`."""
    count, masked, built_for = 1, False, None
    if inference := inference_of(policy, "record"):
        env, count = in_columns(env, inference.columns), min(episodes, 10)
        masked, built_for = bool(inference.policy.mask_size), inference.policy.env_spaces
    elif not callable(policy):
        raise TypeError(f"agent must be an agent, or a function from an observation to an action, not {policy!r}.")
    steps: list[Any] = []
    with closing(open_stepper(env, None, lambda _: count, masked, built_for, for_scoring=True)) as envs:
        if envs.env_spaces.game:
            raise ValueError("record takes an env with one player, not a game.")
        play(as_player(policy, envs.env_spaces, "agent", deterministic), envs, episodes, seed, max_steps, steps)
    view, actions, rewards, terminated, final, ids = concatenate(steps)
    batches = {"observations": view.observation, "actions": actions, "rewards": rewards.astype(np.float64)}
    batches |= {"next_observations": final.observation, "terminated": terminated, "episodes": ids}
    if masked:
        batches |= {"masks": view.action_mask, "next_masks": final.action_mask}
    return envs.env_spaces, batches


def open_envs(
    policy: Policy | None,
    env: Any,
    count: int,
    wanted: dict[str, str],
    opponent: Any = None,
    holder: str = "The env",
    candidates: Any = None,
) -> Stepper:
    """Up to `count` envs for an agent's policy, or for a rule. Masks are read for whoever may need them."""
    masked = bool(policy and policy.mask_size)
    for_others = policy is None or opponent is not None
    reading = True if masked or for_others else None
    built_for, one_seat = policy and policy.env_spaces, opponent is not None
    envs = open_stepper(
        env, None, lambda _: count, reading, built_for, holder, one_seat, for_agent=policy is not None, for_scoring=True
    )
    try:
        envs.pick_from(candidates)
        envs.needs_masks = masked
        envs.tally.track(wanted)
        if isinstance(envs, OneSeat):
            rival = as_player("random" if opponent is None else opponent, envs.env_spaces, "opponent")
            envs.opponents = lambda _: rival
        elif opponent is not None:
            raise ValueError("opponent is for a PettingZoo game, and this env has one player.")
    except BaseException:
        envs.close()
        raise
    return envs


@contextmanager
def validation(
    inference: Inference, env: Any, episodes: int, wanted: dict[str, str]
) -> Iterator[Callable[[], dict[str, float]]]:
    """Yields a function that gives an epoch's validation logs: from the same episodes each time, or none."""

    def validate() -> dict[str, float]:
        result = play(AgentPlayer(inference, deterministic=True), envs, episodes, 0, None)
        return {f"val_{name}": x for name, x in {"episode_return": result.mean, **result.info_means()}.items()}

    if env is None:
        yield dict
        return
    env = in_columns(env, inference.columns)
    with closing(open_envs(inference.policy, env, min(episodes, 10), wanted, holder="The validation env")) as envs:
        refuse_scaled_rewards(envs.layers(), "The validation env")
        yield validate


def play(
    player: Player,
    envs: Stepper,
    episodes: int,
    seed: int | None,
    max_steps: int | None,
    steps: list[Any] | None = None,
) -> Evaluation:
    """Plays in waves of one episode for each env, so envs with short episodes do not get more of them.

    Every step is appended to `steps`, if that is given.
    """
    generator, count = np.random.default_rng(seed), envs.num_envs // envs.columns_per_env
    played, env_seed, max_steps = [], first_seed(seed), max_steps or envs.longest_episode
    for first in range(0, episodes, count):
        if isinstance(envs, OneSeat):
            envs.score_from(first)
        view = envs.reset(None if env_seed is None else env_seed + first)
        played += _wave(player, envs, view, range(first, min(first + count, episodes)), generator, max_steps, steps)
    returns, lengths, cut, figures = zip(*played, strict=True)
    names = dict.fromkeys(name for row in figures for name in row)
    info = {name: np.array([row.get(name, math.nan) for row in figures]) for name in names}
    result = Evaluation(np.array(returns), np.array(lengths), sum(cut), info)
    if result.capped:
        warnings.warn(cut_short(result.capped, episodes, max_steps), stacklevel=4)
    if steps is None and (result.strayed or 0) > MOST_STRAYED:
        warnings.warn(
            f"{result.strayed:.0%} of these steps were outside the simulator's log, so this score says little of the "
            "real system. Train for longer in a cautious simulator, or collect a log that explores more.",
            stacklevel=4,
        )
    return result


def _wave(
    player: Player, envs: Stepper, view: View, episodes: range, generator: Any, max_steps: int, steps: list[Any] | None
) -> list[tuple[float, int, bool, dict[str, float]]]:
    """For each of `episodes`, one to an env: the return, the length, whether the episode was cut, and its info."""
    seats = envs.columns_per_env
    playing = np.arange(envs.num_envs // seats) < len(episodes)
    if isinstance(envs, Games):
        playing &= ~envs.over
    scores, took_part = np.zeros(envs.num_envs), np.zeros(envs.num_envs, bool)
    lengths = np.zeros(len(playing), np.int64)
    state, reward = np.zeros((envs.num_envs, player.state_size), np.float32), np.zeros(envs.num_envs, np.float32)
    figures: dict[int, dict[str, float]] = {}
    while playing.any() and lengths.max() < max_steps:
        actions, state = player.act(view, state, reward, generator)
        outcome = envs.step(actions, hold_after_end=True)
        if steps is not None:
            step = (
                view,
                actions,
                outcome.reward,
                outcome.terminated,
                outcome.final,
                episodes[0] + np.arange(len(playing)),
            )
            steps.append(tf.nest.map_structure(operator.itemgetter(playing), step))
        counts, ended = playing.repeat(seats) & outcome.real, outcome.terminated | outcome.truncated
        if isinstance(player, AgentPlayer) and player.ever_legal:  # The mask of an env that only waits means nothing.
            player.ever_legal.check(view.action_mask[counts])
        scores, took_part, lengths = scores + counts * outcome.reward, took_part | counts, lengths + playing
        figures |= {column: envs.tally.latest[column] for column in np.flatnonzero(counts & ended).tolist()}
        playing &= ~(envs.over if isinstance(envs, Games) else ended)
        view, reward, state = outcome.next, outcome.reward, state * (outcome.real & ~ended)[:, None]
    if isinstance(envs, Games):
        scores += envs.unclaimed()
        took_part |= (scores != 0) | isinstance(envs, OneSeat)
    results = []
    for env in range(len(episodes)):
        columns = env * seats + np.flatnonzero(took_part[env * seats :][:seats])
        rows = [figures[x] if x in figures else envs.tally.so_far(x) for x in columns.tolist()]
        means = {name: _mean(np.array([row.get(name, math.nan) for row in rows])) for name in rows[0]}
        results.append((scores[columns].mean(), lengths[env], bool(playing[env]), means))
    return results


def _mean(values: np.ndarray) -> float:
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))

"""Turns whatever a user passes as `env` into something that can be stepped."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.envs import ids
from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.envs.games import adapters
from tfagents_lite.envs.games.steppers import EverySeat, OneSeat
from tfagents_lite.envs.graph_env import GraphBatch, GraphEnv, GymnasiumView
from tfagents_lite.envs.host import normalizing_wrappers
from tfagents_lite.envs.host.batch import TRAINING_SEEDS, HostBatch
from tfagents_lite.envs.host.info_metrics import GREEDY
from tfagents_lite.envs.host.steppers import EnvList, Stepper, layers_of, spaces_of
from tfagents_lite.envs.host.vector import VectorStepper
from tfagents_lite.envs.ids import find_spec, game_or_same, twin_of
from tfagents_lite.system import limits

Count = Callable[[EnvSpaces], int]
"""How many envs to open, when the user does not say."""
_SEEDED_PACKAGES = ("gymnasium", "ale_py", "pettingzoo", "tfagents_lite")


def open_batch(
    env: Any,
    num_envs: int | None,
    default_count: Count,
    masked: bool | None,
    built_for: EnvSpaces | None = None,
    info_metrics: dict[str, str] | None = None,
    info_keys: tuple[str, ...] = (),
    candidates: Any = None,
) -> EnvBatch:
    """Envs for training. An id with an in-graph twin runs on the twin; objects and factories are never swapped.

    `built_for` is the spaces of an agent that has some: the envs must suit them, and are read into them.
    `masked=None` takes the masks of a game that has some. `candidates` is for an agent that has no spaces yet.
    """
    if isinstance(env := game_or_same(env), str):
        env = env if info_metrics or info_keys else twin_of(find_spec(env)) or env
    else:
        copies = _Copies(env)
        env = copies.first if isinstance(copies.first, GraphEnv) else copies
    if not isinstance(env, GraphEnv):
        stepper = open_stepper(env, num_envs, default_count, masked, built_for, candidates=candidates)
        return HostBatch(stepper, info_metrics, info_keys)
    if info_metrics or info_keys:
        reader = "info_metrics" if info_metrics else "the reward stream's info_keys"
        reader = "constraints" if GREEDY in info_keys else reader
        raise ValueError(f"An in-graph env has no info: leave {reader} out, or use a Gymnasium env.")
    env_spaces = EnvSpaces(env.observation_space, env.action_space, env.max_episode_steps)
    num_envs = num_envs or default_count(env_spaces)
    limits.check_room("num_envs", num_envs, _bytes_per_env(env_spaces))
    return GraphBatch(env, num_envs, bool(masked), built_for or env_spaces.with_roles(candidates, ()))


def open_stepper(
    env: Any,
    num_envs: int | None,
    default_count: Count,
    masked: bool | None,
    built_for: EnvSpaces | None = None,
    holder: str = "The env",
    one_seat: bool = False,
    for_agent: bool = True,
    for_scoring: bool = False,
    candidates: Any = None,
) -> Stepper:
    """Envs on the host. An id gives what `gym.make` does, but a stock Atari id ale-py's native vector env.

    With `one_seat`, a parallel game has one column too, as a turn-based one always has.
    `for_scoring` makes copies only of an env whose episodes are known to depend on their seed alone.
    """
    if isinstance(env := game_or_same(env), str):
        env = _maker(find_spec(env), num_envs, default_count)
    copies = env if isinstance(env, _Copies) else _Copies(env)
    if for_scoring and not _follows_its_seed(copies.first):
        default_count = _one
    with copies.on_failure:
        stepper = _stepper_for(copies, num_envs, default_count, masked, one_seat)
        copies.on_failure.pop_all()
    with ExitStack() as on_failure:
        on_failure.callback(stepper.close)
        if for_agent and (keeper := stepper.statistics_keeper()):
            raise ValueError(normalizing_wrappers.refusal(holder, keeper))
        stepper.read_as(built_for, holder)
        stepper.pick_from(candidates)
        on_failure.pop_all()
    return stepper


def open_one(env: Any, masked: bool, candidates: Any = None) -> Stepper:
    """One env on the host, or one vector env, to look at."""
    return open_stepper(env, None, _one, masked, for_agent=False, candidates=candidates)


def is_remade(env: Any) -> bool:
    """Whether the library makes the envs, or they hold no episode. Otherwise `env` is the user's one object."""
    return not (isinstance(env, gym.Env | VectorEnv) or adapters.is_game(env))


def first_seed(seed: int | None) -> int | None:
    """Episode i of a score or a recording is reset with this plus i. The episodes of two seeds are far apart, and
    above all the seeds of training."""
    if seed is None:
        return None
    return TRAINING_SEEDS + int(np.random.default_rng([seed, 2]).integers(TRAINING_SEEDS - 2 * limits.MOST_EPISODES))


def cut_short(count: int, episodes: int, max_steps: int) -> str:
    return (
        f"{count} of {episodes} episodes were cut at max_steps={max_steps}. "
        "If they do end, raise max_steps, or declare their length with gymnasium.wrappers.TimeLimit."
    )


def describe(env: Any, batch: EnvBatch, num_envs: int) -> str:
    """For the start-up line."""
    name = env if isinstance(env, str) else getattr(getattr(env, "spec", None), "id", None)
    name = name or getattr(env, "__name__", type(getattr(env, "unwrapped", env)).__name__).strip("<>")
    place = "in-graph" if batch.in_graph else "on the host"
    if batch.env_spaces.game:
        name = batch.stepper.name or name
        place = "by self-play" if batch.env_spaces.game == "turns" else f"{batch.stepper.columns_per_env} players"
    elif isinstance(env, str) and batch.in_graph:
        place = "in-graph twin"
    elif isinstance(env, str) and batch.env_spaces.is_atari:
        place = "preprocessed by ale-py" if ids.is_stock_game(find_spec(env)) else "as gym.make gives it"
    return f"{name} ({place}, {num_envs} {'env' if num_envs == 1 else 'envs'})"


class _Copies:
    """The user's one env object, or the envs that a function makes. The `first` shows what kind they are."""

    def __init__(self, env: Any) -> None:
        self.owned = callable(env) and is_remade(env) and not isinstance(env, GraphEnv)
        self._make, self.first = env, env() if self.owned else env
        self.on_failure = ExitStack()
        if self.owned and not is_remade(self.first):
            self.on_failure.callback(self.first.close)

    def make(self, count: int, env_spaces: EnvSpaces) -> list[Any]:
        """`count` envs, from the first on."""
        limits.check_copies(count, _bytes_per_env(env_spaces))
        envs, simulators = [self.first], {id(self.first.unwrapped)}
        for _ in limits.while_they_fit("num_envs", count):
            envs.append(made := self._make())
            if id(made.unwrapped) in simulators:
                raise ValueError("The env factory returned the same env twice: it must make a new one.")
            simulators.add(id(made.unwrapped))
            self.on_failure.callback(made.close)
        return envs


def _maker(spec: EnvSpec, num_envs: int | None, default_count: Count) -> Callable[[], Any]:
    if not ids.is_stock_game(spec):
        return functools.partial(gym.make, spec, disable_env_checker=True)
    num_envs = num_envs or default_count(ids.ATARI_SPACES)
    limits.check_copies(num_envs, ids.BYTES_PER_GAME + _bytes_per_env(ids.ATARI_SPACES))
    return functools.partial(ids.atari_env, spec, num_envs)


def _stepper_for(copies: _Copies, count: int | None, default: Count, masked: bool | None, one_seat: bool) -> Stepper:
    first, owned = copies.first, copies.owned
    if is_remade(first) and not isinstance(first, GraphEnv):
        raise TypeError(
            "env must be a Gymnasium id, a gymnasium.Env, a VectorEnv, an rl.envs.GraphEnv, a PettingZoo env, "
            f"or a function that makes one, not {first!r}."
        )
    if not owned or isinstance(first, VectorEnv | GraphEnv):
        held = first.num_envs if isinstance(first, VectorEnv) else 1
        if count not in (None, held):
            raise ValueError(
                f"num_envs={count}, but this env object holds {held}: leave num_envs out, "
                "or pass an id or a function that makes one env."
            )
        count = held
    if isinstance(first, VectorEnv):
        return VectorStepper(first, bool(masked), owned)
    if isinstance(first, GraphEnv):
        return EnvList([GymnasiumView(first)], bool(masked), owned)
    if adapters.is_game(first):
        game = adapters.as_game(first)
        env_spaces = game.env_spaces()
        one_seat = one_seat or env_spaces.game == "turns"
        count = count or math.ceil(default(env_spaces) / (1 if one_seat else len(game.players)))
        all_games = [game, *map(adapters.as_game, copies.make(count, env_spaces)[1:])]
        masked = env_spaces.offers_mask if masked is None else masked
        return (OneSeat if one_seat else EverySeat)(all_games, env_spaces, masked, owned)
    env_spaces = spaces_of(first)
    envs = copies.make(count or default(env_spaces), env_spaces)
    for index, env in enumerate(envs[1:], 1):
        env_spaces.check_matches(spaces_of(env), f"Env {index}", "env 0 has")
    return EnvList(envs, bool(masked), owned)


def _one(_: EnvSpaces) -> int:
    return 1


def _follows_its_seed(env: Any) -> bool:
    """Another env may go through a list of days, or draw from a global generator. Its copies would then play the same
    episodes as each other, and other ones than a single env does."""
    layers = layers_of(env) if hasattr(env, "unwrapped") else [env]
    return all(type(layer).__module__.partition(".")[0] in _SEEDED_PACKAGES for layer in layers)


def _bytes_per_env(env_spaces: EnvSpaces) -> int:
    """The least that a step takes: the observation before and after, in the rollout and in the update."""
    return 1000 + 4 * spaces.bytes_of(env_spaces.observation)

"""PettingZoo's two kinds of env behind one interface: some players are to move, and then they do."""

import dataclasses
import math
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.reading.protocol import Protocol


class Seen(NamedTuple):
    """What a player is shown: when it is to move, or when its episode has ended."""

    observation: Any
    info: Mapping[str, Any]
    terminated: bool = False
    truncated: bool = False

    @property
    def is_over(self) -> bool:
        return self.terminated or self.truncated


def is_game(env: Any) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")  # Whoever has made such an env has imported it.
    return pettingzoo is not None and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv)


def as_game(env: Any) -> "Game":
    from pettingzoo import ParallelEnv
    from pettingzoo.utils import OrderEnforcingWrapper, conversions

    if isinstance(env, conversions.turn_based_aec_to_parallel_wrapper):  # It asks all players, and ignores all but one.
        return TurnBasedGame(env.aec_env)
    if isinstance(env, ParallelEnv):
        return ParallelGame(env)
    if isinstance(env, OrderEnforcingWrapper) and isinstance(env.env, conversions.parallel_to_aec_wrapper):
        return ParallelGame(env.env.env)
    return (CycleGame if getattr(env, "metadata", {}).get("is_parallelizable") else TurnBasedGame)(env)


class Game:
    """One PettingZoo env, and where its players stand.

    Attributes:
        to_move: what each player that must now move sees. It is empty once the game is over.
        ended: what each player saw as its episode ended. The caller takes them out.
        earned: each player's rewards since the caller last took them out.
    """

    kind: str
    protocol: Protocol
    index: int

    def __init__(self, env: Any) -> None:
        if not getattr(env, "possible_agents", None):
            raise ValueError("The game must list every player that can take part, in possible_agents.")
        self.env, self.players = env, list(env.possible_agents)
        self.to_move: dict[Any, Seen] = {}
        self.ended: dict[Any, Seen] = {}
        self.earned: dict[Any, float] = {}

    def env_spaces(self) -> EnvSpaces:
        first, *others = self.players
        shared = EnvSpaces(self.env.observation_space(first), self.env.action_space(first), game=self.kind)
        for player in others:
            own = EnvSpaces(self.env.observation_space(player), self.env.action_space(player))
            try:
                shared.check_matches(own, f"Player {player!r}", f"{first!r} has")
            except ValueError as error:
                raise ValueError(
                    f"{error} All players share one policy, so pad their spaces to one size, as SuperSuit's "
                    "pad_observations_v0 and pad_action_space_v0 do."
                ) from None
        self.reset(None)
        in_info = any(spaces.MASK_KEY in seen.info for seen in self.to_move.values())
        offers_mask = (shared.mask_in_observation or in_info) and spaces.mask_size(shared.action) > 0
        return dataclasses.replace(shared, offers_mask=offers_mask)

    def reset(self, seed: int | None) -> None:
        raise NotImplementedError

    def play(self, actions: dict[Any, Any]) -> None:
        """Takes an action for each player in `to_move`."""
        raise NotImplementedError

    def _number(self, reward: Any) -> float:
        return reward if type(reward) in (int, float) else self.protocol.reward(reward, self.index)

    def _earn(self, player: Any, reward: float) -> None:
        self.earned[player] = self.earned.get(player, 0.0) + reward


class ParallelGame(Game):
    kind = "parallel"

    def reset(self, seed: int | None) -> None:
        observations, infos = self.env.reset(seed=seed)
        self.ended, self.earned = {}, {}
        self._show(observations, infos)

    def play(self, actions: dict[Any, Any]) -> None:
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        for player in self.players:  # One who has left, or is yet to move, may be paid too.
            if player in rewards:
                self._earn(player, self._number(rewards[player]))
        for player in actions:
            cut, last = bool(truncations.get(player)), self.to_move[player].observation
            ends = bool(terminations.get(player)) or (player not in self.env.agents and not cut)
            if ends or cut:
                self.ended[player] = Seen(observations.get(player, last), infos.get(player, {}), ends, cut)
        self._show(observations, infos, [x for x in actions if terminations.get(x) or truncations.get(x)])

    def _show(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any], gone: Any = ()) -> None:
        if strangers := [player for player in self.env.agents if player not in self.players]:
            raise ValueError(f"Player {strangers[0]!r} has joined the game, but is not in its possible_agents.")
        self.to_move = {x: Seen(observations[x], infos.get(x, {})) for x in self.env.agents if x not in gone}


class TurnBasedGame(Game):
    """A player's step runs from its turn to its next turn, and earns all that comes to it in between."""

    kind = "turns"
    _accumulates = False
    """Whether `last()` has ever given a reward."""

    def reset(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self.ended, self.earned = {}, {}
        # The sums of `env.rewards`, since each player's turn and since the start.
        self._since_turn: dict[Any, float] = defaultdict(float)
        self._since_start: dict[Any, float] = defaultdict(float)
        self._find_the_turn()

    def play(self, actions: dict[Any, Any]) -> None:
        self._move(*actions.values())
        self._find_the_turn()

    def _move(self, action: Any) -> None:
        self.env.step(action)
        for player, reward in self.env.rewards.items():
            number = self._number(reward)
            self._since_turn[player] += number
            self._since_start[player] += number

    def _find_the_turn(self) -> None:
        self.to_move = {}
        if seen := self._next_turn():
            self.to_move[self.env.agent_selection] = seen

    def _next_turn(self) -> Seen | None:
        """Pays the players whose episodes have ended, and the one to move. Returns what that one sees, if any."""
        env = self.env
        while env.agents:
            player = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            self._pay(player, reward)
            if not (terminated or truncated):
                return Seen(observation, info)
            self.ended[player] = Seen(observation, info, bool(terminated), bool(truncated))
            env.step(None)
        for player in self.players:  # Those who left earlier, or got no last turn.
            if player in self.ended or player not in env._cumulative_rewards:
                self._earn(player, self._since_turn.pop(player, 0.0))
            else:
                self._pay(player, env._cumulative_rewards[player])
        return None

    def _pay(self, player: Any, accumulated: Any) -> None:
        self._earn(player, self._owed(player, accumulated))
        self._since_turn[player] = 0.0

    def _owed(self, player: Any, accumulated: Any) -> float:
        """What `last()` gives. Where a game never adds to that sum, or never restarts it, `env.rewards` tells."""
        accumulated = self._number(accumulated)
        self._accumulates = self._accumulates or accumulated != 0
        if self._accumulates and not math.isclose(accumulated, self._since_start[player], rel_tol=1e-5):
            return accumulated
        return self._since_turn[player]


class CycleGame(TurnBasedGame):
    """A turn-based env that changes only once all players have moved, so that they can choose at once."""

    kind = "parallel"

    def reset(self, seed: int | None) -> None:
        self._paid_ahead: dict[Any, float] = {}
        super().reset(seed)

    def play(self, actions: dict[Any, Any]) -> None:
        waiting = dict(actions)
        while self.env.agents and self.env.agent_selection in waiting:
            self._move(waiting.pop(self.env.agent_selection))
            self._next_turn()
        self._show_all()

    def _find_the_turn(self) -> None:
        self._next_turn()
        self._show_all()

    def _show_all(self) -> None:
        """A cycle's rewards belong to its step, so those who move later in the next one are paid before their turn."""
        env = self.env
        self.to_move = {player: Seen(env.observe(player), env.infos[player]) for player in env.agents}
        for player in self.to_move.keys() - {env.agent_selection}:
            owed = self._owed(player, env._cumulative_rewards[player])
            self._earn(player, owed - self._paid_ahead.get(player, 0.0))
            self._paid_ahead[player] = owed

    def _pay(self, player: Any, accumulated: Any) -> None:
        super()._pay(player, accumulated)
        self._earn(player, -self._paid_ahead.pop(player, 0.0))

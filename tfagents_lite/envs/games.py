"""PettingZoo's two kinds of env behind one interface: some players are to move, and then they do."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from tfagents_lite import spaces
from tfagents_lite.reading.protocol import Protocol


class Seen(NamedTuple):
    """What a player is shown: when it is to move, or when its episode has ended."""

    observation: Any
    info: Mapping[str, Any]
    terminated: bool = False
    truncated: bool = False


def is_game(env: Any) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")  # Whoever has made such an env has imported it.
    return pettingzoo is not None and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv)


def as_game(env: Any) -> "Game":
    from pettingzoo import ParallelEnv
    from pettingzoo.utils.conversions import aec_to_parallel

    if isinstance(env, ParallelEnv):
        return ParallelGame(env)
    moves_at_once = getattr(env, "metadata", {}).get("is_parallelizable")
    return ParallelGame(aec_to_parallel(env)) if moves_at_once else TurnBasedGame(env)


class Game:
    """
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

    def env_spaces(self) -> spaces.EnvSpaces:
        first, *others = self.players
        shared = spaces.EnvSpaces(self.env.observation_space(first), self.env.action_space(first), game=self.kind)
        for player in others:
            own = spaces.EnvSpaces(self.env.observation_space(player), self.env.action_space(player))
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

    def _earn(self, rewards: Mapping[Any, Any]) -> None:
        for player, reward in rewards.items():
            number = reward if type(reward) in (int, float) else self.protocol.reward(reward, self.index)
            self.earned[player] = self.earned.get(player, 0.0) + number


class ParallelGame(Game):
    kind = "parallel"

    def reset(self, seed: int | None) -> None:
        observations, infos = self.env.reset(seed=seed)
        self.ended, self.earned = {}, {}
        self._show(observations, infos)

    def play(self, actions: dict[Any, Any]) -> None:
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        self._earn({player: rewards[player] for player in actions if player in rewards})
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

    def reset(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self.ended, self.earned = {}, {}
        self._find_the_turn()

    def play(self, actions: dict[Any, Any]) -> None:
        self.env.step(*actions.values())
        self._earn(self.env.rewards)
        self._find_the_turn()

    def _find_the_turn(self) -> None:
        env, self.to_move = self.env, {}
        while env.agents:
            player = env.agent_selection
            observation, _, terminated, truncated, info = env.last()
            if not (terminated or truncated):
                self.to_move = {player: Seen(observation, info)}
                return
            self.ended[player] = Seen(observation, info, bool(terminated), bool(truncated))
            env.step(None)

"""Games as steppers: with a column for every player, or with one for a seat that faces opponents."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np

from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.envs.batch import Outcome, View
from tfagents_lite.envs.games.adapters import Game, Seen
from tfagents_lite.envs.host.info_metrics import VERSUS_RANDOM
from tfagents_lite.envs.host.steppers import Stepper

_MOST_EMPTY_GAMES = 1000


class Player(Protocol):
    """Acts on a batch. `state` has `state_size` numbers in each row, which are zeros as an episode starts."""

    state_size: int
    is_yardstick: bool
    """Whether it never changes, so that the return against it shows progress."""

    def act(self, view: View, state: np.ndarray, reward: np.ndarray, generator: np.random.Generator) -> Nest:
        """The actions, and the next state."""


class Games(Stepper):
    """What `EverySeat` and `OneSeat` share."""

    def __init__(self, games: Sequence[Game], columns: int, env_spaces: Any, masked: bool, owned: bool) -> None:
        envs = [game.env for game in games]
        super().__init__(len(games) * columns, env_spaces, masked, envs, envs if owned else [])
        self._games, self.columns_per_env = list(games), columns
        self.name = getattr(envs[0], "metadata", {}).get("name")
        for index, game in enumerate(games):
            game.protocol, game.index = self._reader.protocol, index

    @property
    def over(self) -> np.ndarray:
        """For each game, whether it waits for a `reset`."""
        raise NotImplementedError

    def unclaimed(self) -> np.ndarray:
        """For each column, what the present game has paid its player outside the steps that it took."""
        raise NotImplementedError

    def _read(self, seen: Seen, index: int) -> tuple[list[Any], Any]:
        """A copy of the observation's leaves, and the mask if that is not among them."""
        reader, mask = self._reader, None
        if reader.asks_for_masks:
            needed = self.needs_masks and not seen.is_over
            mask = reader.mask_or_all(seen.info.get(spaces.MASK_KEY), index, needed)
        observation = self._blank() if seen.observation is None and seen.terminated else seen.observation
        return [leaf.snapshot(observation, index) for leaf in reader.leaves], mask

    def _stacked(self, rows: Sequence[Any], idle: Collection[int] = ()) -> View:
        """`idle` are the rows on which no action is taken."""
        leaves, masks = zip(*rows, strict=True)
        arrays = self._reader.stack([list(column) for column in zip(*leaves, strict=True)])
        return self._view(arrays, masks if self._reader.asks_for_masks else None, idle)

    def _blank(self) -> Any:
        def blank(leaf: spaces.Leaf) -> Any:
            if leaf.is_list:
                return leaf.space.unpack([b""] * leaf.size)
            return np.zeros(leaf.space.shape, leaf.space.dtype) + getattr(leaf.space, "start", 0)

        return spaces.map_leaves(blank, self._own_spaces.observation)

    def _count(self, index: int, seen: Seen, **more: float) -> None:
        if self.tally.watching:
            self.tally.see(index, seen.info)
        if seen.is_over:
            self.tally.end(index, {**seen.info, **more})


class EverySeat(Games):
    """The policy plays all players of parallel games. The column of one who is absent has steps that are not real.

    Once a game has paid a player who had left, the episodes of those who leave last until the game ends, so that such
    rewards are learnt from. Their actions meanwhile are ignored.
    """

    def __init__(self, games: Sequence[Game], env_spaces: EnvSpaces, masked: bool, owned: bool) -> None:
        super().__init__(games, len(games[0].players), env_spaces, masked, owned)
        self._seats = [(game, player) for game in games for player in game.players]
        self._pays_leavers = False
        self._leavers: dict[int, Seen] = {}

    @property
    def over(self) -> np.ndarray:
        return np.array([not game.to_move for game in self._games])

    def unclaimed(self) -> np.ndarray:
        return np.array([game.earned.get(player, 0.0) for game, player in self._seats])

    def _reset(self, seed: int | None) -> View:
        self._leavers = {}
        for index, game in enumerate(self._games):
            self._start(game, None if seed is None else seed + index)
        self._absent = self._read(Seen(self._blank(), {}, terminated=True), 0)
        return self._stacked(*self._waiting())

    def step(self, action: Any, hold_after_end: bool = False) -> Outcome:
        self._source.step += 1
        real = np.array([player in game.to_move for game, player in self._seats])
        real[list(self._leavers)] = True
        actions, rewards = self._unbatch(action), [0.0] * self.num_envs
        for game in filter(lambda game: game.to_move, self._games):
            own = actions[game.index * self.columns_per_env :][: self.columns_per_env]
            game.play({player: x for player, x in zip(game.players, own, strict=True) if player in game.to_move})
        endings: dict[int, Seen] = {}
        for index in np.flatnonzero(real).tolist():
            game, player = self._seats[index]
            rewards[index] = game.earned.pop(player, 0.0)
            seen = game.ended.pop(player, None) or self._leavers.pop(index, None)
            if seen and seen.terminated and self._pays_leavers and game.to_move and player not in game.to_move:
                self._leavers[index] = seen
                continue
            self._count(index, seen or game.to_move[player])
            if seen:
                endings[index] = seen
        (rows, idle), flags = self._waiting(), np.zeros((2, self.num_envs), bool)
        for index, seen in endings.items():
            rows[index], flags[:, index] = self._read(seen, index), seen[2:]
        final = following = self._stacked(rows, idle)
        if flags.any():
            for game in filter(lambda game: not (game.to_move or hold_after_end), self._games):
                self._start(game, None)
            following = self._stacked(*self._waiting())
        return Outcome(self._reader.protocol.listed_rewards(rewards), flags[0], flags[1], final, following, real)

    def _start(self, game: Game, seed: int | None) -> None:
        self._pays_leavers = self._pays_leavers or (not game.to_move and any(game.earned.values()))
        game.reset(seed)
        if not game.to_move:
            raise ValueError("The game has no players after its reset: env.agents is empty.")

    def _waiting(self) -> tuple[list[Any], set[int]]:
        shown = [game.to_move.get(player) for game, player in self._seats]
        rows = [self._read(seen, index) if seen else self._absent for index, seen in enumerate(shown)]
        for index, seen in self._leavers.items():
            rows[index] = self._read(seen, index)
        return rows, {index for index, seen in enumerate(shown) if not seen}


class _Match:
    """One episode of a game, from one seat."""

    def __init__(self, game: Game, seat: Any, opponent: Player, most_moves: int) -> None:
        self.game, self.seat, self.opponent, self.score = game, seat, opponent, 0.0
        self.moves_left = most_moves
        """Of those that are played out after the seat has left, since the game may still pay it."""
        self.states: dict[Any, np.ndarray] = {}

    def last_reward(self, player: Any) -> float:
        """Takes what an opponent has earned since its last move. As for any policy, its first move sees 0."""
        earned = self.game.earned.pop(player, 0.0)
        return earned if player in self.states else 0.0

    @property
    def waits(self) -> bool:
        """Whether others must move before the seat's step is complete."""
        if not self.game.to_move or self.seat in self.game.to_move:
            return False
        ending = self.game.ended.get(self.seat)
        return ending is None or (ending.terminated and self.moves_left > 0)


class OneSeat(Games):
    """The policy takes each seat in turn, an episode at a time. `opponents` gives who takes all the others."""

    opponents: Callable[[np.random.Generator], Player]

    def __init__(self, games: Sequence[Game], env_spaces: EnvSpaces, masked: bool, owned: bool) -> None:
        super().__init__(games, 1, env_spaces, masked, owned)
        self._generator, self._episodes = np.random.default_rng(), itertools.count()
        self._matches: dict[int, _Match] = {}
        self._is_scoring = False

    def score_from(self, episode: int) -> None:
        """Game i of the next `reset` is episode `episode + i`, even if it is over before the seat's first turn."""
        self._episodes, self._is_scoring = itertools.count(episode), True

    @property
    def over(self) -> np.ndarray:
        return np.array([index in self._over for index in range(self.num_envs)])

    def unclaimed(self) -> np.ndarray:
        return np.array([match.game.earned.get(match.seat, 0.0) for match in self._matches.values()])

    def _reset(self, seed: int | None) -> View:
        if seed is not None:
            self._generator = np.random.default_rng([seed, 1])
            self._episodes = self._episodes if self._is_scoring else itertools.count(seed)
        self._over: set[int] = set()
        self._rows: list[Any] = [None] * self.num_envs
        self._start(list(range(self.num_envs)), seed)
        return self._stacked(self._rows, self._over)

    def step(self, action: Any, hold_after_end: bool = False) -> Outcome:
        self._source.step += 1
        playing = [index for index in range(self.num_envs) if index not in self._over]
        real, flags = ~self.over, np.zeros((2, self.num_envs), bool)
        actions, rewards = self._unbatch(action), [0.0] * self.num_envs
        self._move(playing, actions)
        self._let_others_move(playing)
        for index in playing:
            match = self._matches[index]
            rewards[index] = match.game.earned.pop(match.seat, 0.0)
            match.score += rewards[index]
            gone = Seen(None, {}, terminated=True)
            seen = match.game.ended.get(match.seat) or match.game.to_move.get(match.seat, gone)
            self._rows[index], flags[:, index] = self._read(seen, index), seen[2:]
            self._count(index, seen, **{VERSUS_RANDOM: match.score} if match.opponent.is_yardstick else {})
        self._over.update(ended := np.flatnonzero(flags.any(axis=0)).tolist())
        final = following = self._stacked(self._rows, self._over)
        if ended and not hold_after_end:
            self._start(ended, None)
            following = self._stacked(self._rows, self._over)
        return Outcome(self._reader.protocol.listed_rewards(rewards), flags[0], flags[1], final, following, real)

    def _start(self, indices: list[int], seed: int | None) -> None:
        """A game that ends before the seat's first turn counts in the score, but has no step to learn from."""
        self._over.difference_update(indices)
        for attempt in range(_MOST_EMPTY_GAMES):
            for index in indices:
                game = self._games[index]
                game.reset(None if seed is None or attempt else seed + index)
                seat = game.players[next(self._episodes) % len(game.players)]
                self._matches[index] = _Match(game, seat, self.opponents(self._generator), self.longest_episode)
            self._let_others_move(indices)
            if not (indices := [index for index in indices if not self._show_first_turn(index)]):
                return
        raise ValueError(f"In {_MOST_EMPTY_GAMES:,} games in a row, the agent's seat never had a turn.")

    def _show_first_turn(self, index: int) -> bool:
        """Shows the seat its first observation. Returns False if it needs another game."""
        match = self._matches[index]
        game, seat = match.game, match.seat
        if seen := game.to_move.get(seat):
            self._rows[index] = self._read(seen, index)
            return True
        score = game.earned.get(seat, 0.0)
        if seat not in game.ended and not score:  # It took no part in this game.
            return False
        if self._is_scoring:
            self._rows[index] = self._read(Seen(None, {}, terminated=True), index)
            self._over.add(index)
        elif match.opponent.is_yardstick:
            self.tally.add({VERSUS_RANDOM: score})
        return self._is_scoring

    def _let_others_move(self, indices: list[int]) -> None:
        while indices := [index for index in indices if self._matches[index].waits]:
            self._move(indices, None)

    def _move(self, indices: list[int], own_actions: Any) -> None:
        """One move in each of these games, with one call for each opponent."""
        moves: dict[int, dict[Any, Any]] = {index: {} for index in indices}
        asked = defaultdict(list)
        for index in indices:
            match = self._matches[index]
            if match.seat in match.game.ended:
                match.moves_left -= 1
            for player in match.game.to_move:
                if player == match.seat:
                    moves[index][player] = own_actions[index]
                else:
                    asked[match.opponent].append((index, match, player))
        for opponent, seats in asked.items():
            view = self._stacked([self._read(match.game.to_move[player], index) for index, match, player in seats])
            first = np.zeros(opponent.state_size, np.float32)
            states = np.array([match.states.get(player, first) for _, match, player in seats])
            rewards = [match.last_reward(player) for _, match, player in seats]
            actions, states = opponent.act(view, states, np.array(rewards, np.float32), self._generator)
            for (index, match, player), action, state in zip(seats, self._unbatch(actions), states, strict=True):
                moves[index][player], match.states[player] = action, state
        for index in indices:
            self._games[index].play(moves[index])

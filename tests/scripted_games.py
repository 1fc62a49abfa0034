"""Tiny PettingZoo games that follow a script, so that each transition is known."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv


class _Shared:
    """A player sees its own number and the move's. Each move pays every player `10 * move + their number`."""

    metadata, possible_agents = {"name": "scripted"}, ["a", "b", "c"]

    def observation_space(self, player):
        return Box(0, 100, (2,))

    def action_space(self, player):
        return Discrete(2)

    def observe(self, player):
        return np.float32([self.possible_agents.index(player), self.move])

    def pay(self):
        return {player: 10.0 * self.move + self.possible_agents.index(player) for player in self.agents}


class Turns(_Shared, AECEnv):
    """`a` moves twice in a row, `c` leaves after the fourth move, and `b` has the last."""

    order, leaves_after = "aabcab", {"a": 6, "b": 6, "c": 4}

    def reset(self, seed=None, options=None):
        self.agents, self.move, self.agent_selection = list(self.possible_agents), 0, "a"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {player: {} for player in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[self.agent_selection] = 0
        self.move += 1
        self.rewards = self.pay()
        self.terminations = {player: self.move >= self.leaves_after[player] for player in self.agents}
        self.agent_selection = self.order[self.move % len(self.order)]
        self._accumulate_rewards()
        self._deads_step_first()


class Crowd(_Shared, ParallelEnv):
    """`b` leaves after 2 moves, `c` joins after 1, `d` never comes, and a time limit ends the game after 4."""

    possible_agents = ["a", "b", "c", "d"]

    def reset(self, seed=None, options=None):
        self.agents, self.move = ["a", "b"], 0
        return {x: self.observe(x) for x in self.agents}, {x: {} for x in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.move += 1
        rewards, shown = self.pay(), self.agents + ["c"] * (self.move == 1)
        ends, cuts = {x: (x, self.move) == ("b", 2) for x in shown}, dict.fromkeys(shown, self.move == 4)
        self.agents = [x for x in shown if not (ends[x] or cuts[x])]
        return {x: self.observe(x) for x in shown}, rewards, ends, cuts, {x: {"move": self.move} for x in shown}


class Clearing(Turns):
    """It shows its rewards only through `last()`."""

    def step(self, action):
        super().step(action)
        self._clear_rewards()


class NeverAccumulating(Turns):
    def _accumulate_rewards(self):
        pass


class NeverRestarting(Turns):
    """`last()` gives a player's sum for the whole game."""

    def step(self, action):
        player, so_far = self.agent_selection, self._cumulative_rewards[self.agent_selection]
        super().step(action)
        if action is not None:
            self._cumulative_rewards[player] += so_far


class Fold(Turns):
    """With action 0 the first player folds at once and pays 1 to the second. Otherwise it wins 1 after both moved."""

    possible_agents = ["a", "b"]

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.move += 1
        if self.move == 2 or action == 0:
            won = 1 if self.move == 2 else -1
            self.rewards, self.terminations = {"a": won, "b": -won}, dict.fromkeys(self.agents, True)
        self.agent_selection = self.agents[self.move % 2]
        self._accumulate_rewards()


class Bequest(_Shared, ParallelEnv):
    """`b` leaves after one move. Two moves later both are paid 10, if that move was a 1."""

    possible_agents = ["a", "b"]

    def reset(self, seed=None, options=None):
        self.agents, self.move, self.willed = ["a", "b"], 0, 0
        return {x: self.observe(x) for x in self.agents}, {x: {} for x in self.agents}

    def observe(self, player):
        return np.float32([self.possible_agents.index(player), self.move + 10 * self.willed])

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.move, self.willed = self.move + 1, actions.get("b", self.willed)
        ends = {x: x == "b" or self.move == 3 for x in actions}
        self.agents = [x for x in actions if not ends[x]]
        rewards = dict.fromkeys(self.possible_agents, 10.0 * self.willed * (self.move == 3))
        return {x: self.observe(x) for x in actions}, rewards, ends, dict.fromkeys(actions, False), {}


class Nim(AECEnv):
    """Two players take 1 to 3 from a pile, and whoever takes the last wins. The winning move leaves a multiple of 4."""

    metadata, possible_agents, most = {"name": "nim"}, ["a", "b"], 11

    def observation_space(self, player):
        return Discrete(self.most + 1)

    def action_space(self, player):
        return Discrete(3)

    def observe(self, player):
        return self.pile

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "random"):
            self.random = np.random.default_rng(seed)
        self.pile = int(self.random.integers(5, self.most + 1))
        self.agents, self.agent_selection = list(self.possible_agents), "a"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {player: {} for player in self.agents}

    def step(self, action):
        player = self.agent_selection
        if self.terminations[player]:
            self._was_dead_step(action)
            return
        self.pile, self.agent_selection = max(self.pile - 1 - int(action), 0), "b" if player == "a" else "a"
        if not self.pile:
            self.rewards, self.terminations = {player: 1, self.agent_selection: -1}, dict.fromkeys(self.agents, True)
            self._accumulate_rewards()

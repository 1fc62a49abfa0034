"""Self-play on PettingZoo's tic-tac-toe, and one shared policy on mpe2's simple_spread, with default arguments."""

import functools

import numpy as np
from harness import Case, main
from mpe2 import simple_spread_v4

import tfagents_lite as rl

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
GAMES = 1000
TIC_TAC_TOE = "classic/tictactoe-v3"


@functools.cache
def move_values(own, other):
    """By minimax, for the player who is to move: 1 for a move that wins, 0 for a draw, and -1 for a loss."""

    def value(square):
        after = own | {square}
        if any(after.issuperset(line) for line in LINES):
            return 1
        return -max(move_values(other, after).values(), default=0)

    return {square: value(square) for square in range(9) if square not in own | other}


def perfect_player(generator):
    """It picks at random among the best moves, so it tries every line that perfect play allows."""

    def play(observation):
        planes = observation["observation"].reshape(9, 2).T
        values = move_values(*(frozenset(np.flatnonzero(plane).tolist()) for plane in planes))
        return generator.choice([square for square, value in values.items() if value == max(values.values())])

    return play


@functools.cache
def tic_tac_toe(kind, steps, seed):
    agent = kind(seed=seed)
    logs = agent.fit(TIC_TAC_TOE, steps, verbose=0).history
    perfect = agent.evaluate(TIC_TAC_TOE, GAMES, seed=0, opponent=perfect_player(np.random.default_rng(0)))
    random = agent.evaluate(TIC_TAC_TOE, GAMES, seed=0, opponent="random")
    curve = list(zip(logs["env_steps"], logs["episode_return"], strict=True))
    return {
        "share not lost to perfect play": {"score": np.mean(perfect.returns >= 0)},
        "share won against random play": {"score": np.mean(random.returns > 0), "curve": curve},
    }


def spread(seed):
    agent = rl.PPO(seed=seed)
    agent.fit(simple_spread_v4.parallel_env, 600_000, verbose=0)
    ours, random = (rl.evaluate(x, simple_spread_v4.parallel_env, 200, seed=10_000).mean for x in (agent, "random"))
    print(f"PPO {ours:.1f}, random play {random:.1f}")
    return {"score": 1 - ours / random}


TARGETS = {"share not lost to perfect play": 1, "share won against random play": 0.9}
CASES = [
    *(
        Case("Tic-tac-toe", f"{kind.__name__}, {steps:,} steps, {name}", run, target, seeds=3)
        for kind, steps in [(rl.PPO, 800_000), (rl.DQN, 200_000)]
        for name, target in TARGETS.items()
        for run in [lambda seed, kind=kind, steps=steps, name=name: tic_tac_toe(kind, steps, seed)[name]]
    ),
    Case("simple_spread", "PPO, 600,000 steps, share of random play's cost saved", spread, 1 / 3, seeds=3),
]

if __name__ == "__main__":
    main("games", CASES)

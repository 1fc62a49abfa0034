"""What hindsight, a game and `compare` cost, each beside the same work without it."""

import sys
import time
from pathlib import Path

import numpy as np
import pettingzoo
from mpe2 import simple_spread_v4

import tfagents_lite as rl

sys.path.insert(0, str(Path(__file__).parents[1] / "learning"))
from goal_envs import BitFlipping


def seconds(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def hindsight():
    agents = [rl.DQN(seed=0, hindsight=x, n_step=1) for x in ("future", None)]
    times = [[seconds(agent.fit, BitFlipping, 8192, epochs=1, verbose=0) for agent in agents] for _ in range(4)]
    with_it, without = np.median(times[1:], axis=0)
    print(f"DQN on 15 bits takes {with_it / without:.2f}x as long with hindsight, for the same steps and updates.")


def game(name, make_game, steps):
    moves = 0

    def counted():
        env = make_game()
        step = env.step

        def counting_step(action):
            nonlocal moves
            moves += action is not None
            return step(action)

        env.step = counting_step
        return env

    def speed(play):
        before = moves
        taken = seconds(play)
        return (moves - before) / taken

    agent = rl.PPO(seed=0)
    agent.fit(counted, 1, verbose=0)
    training, alone = (
        speed(lambda: agent.fit(counted, steps, epochs=1, verbose=0)),
        speed(lambda: play_alone(counted())),
    )
    print(f"{name}: {training:,.0f} moves a second while PPO trains, and {alone:,.0f} alone: {training / alone:.2f}x.")


def play_alone(env, moves=6000):
    """PettingZoo's own loop, with the first legal action."""
    env.reset(seed=0)
    for _ in range(moves):
        if not env.agents:
            env.reset()
        if not hasattr(env, "last"):
            env.step(dict.fromkeys(env.agents, 0))
            continue
        observation, _, terminated, truncated, _ = env.last()
        env.step(None if terminated or truncated else observation["action_mask"].argmax())


def seeds():
    one, five = (seconds(rl.compare, {"PPO": rl.PPO()}, "CartPole-v1", seeds=x, verbose=False) for x in (1, 5))
    print(f"compare on CartPole: {one:.0f} s for one seed, and {five:.0f} s for five: {five / one:.2f}x.")


if __name__ == "__main__":
    hindsight()
    game("Tic-tac-toe", lambda: pettingzoo.make("aec", "classic/tictactoe-v3"), 16_384)
    game("simple_spread", simple_spread_v4.parallel_env, 16_384)
    seeds()

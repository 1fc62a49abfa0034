"""Trains an agent by self-play, in a few minutes, and lets you play it in the terminal. It needs the "games" extra."""

import itertools
from contextlib import suppress

import pettingzoo

import tfagents_lite as rl

GAME = "classic/tictactoe-v3"


def show(observation):
    """You are X. A free square shows its number."""
    yours, its = observation["observation"].reshape(9, 2).T
    marks = ["X" if yours[square] else "O" if its[square] else str(square + 1) for square in range(9)]
    print("", *(" ".join(marks[row : row + 3]) for row in (0, 3, 6)), sep="\n")


def ask(observation):
    show(observation)
    free = [str(square + 1) for square in range(9) if observation["action_mask"][square]]
    while (answer := input("Your square (Ctrl-C ends): ").strip()) not in free:
        print(f"The free squares are {', '.join(free)}.")
    return int(answer) - 1


def play(agent, game, your_seat):
    game.reset()
    for player in game.agent_iter():
        observation, reward, terminated, truncated, _ = game.last()
        if not (terminated or truncated):
            game.step(ask(observation) if player == your_seat else agent.predict(observation))
            continue
        if player == your_seat:
            show(observation)
            print({1: "You win.", 0: "A draw.", -1: "You lose."}[reward])
        game.step(None)


def main():
    agent, game = rl.PPO(seed=0), pettingzoo.make("aec", GAME)
    agent.fit(GAME, steps=400_000)
    with suppress(EOFError, KeyboardInterrupt):
        for your_seat in itertools.cycle(game.possible_agents):
            play(agent, game, your_seat)


if __name__ == "__main__":
    main()

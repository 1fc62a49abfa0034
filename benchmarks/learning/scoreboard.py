"""Agents with no arguments, on tasks of many kinds. The targets come from published, per-task tuned scores."""

from functools import partial

from gymnasium.wrappers import TimeLimit
from harness import Case, main, train_and_score
from inventory import Inventory
from peers import run_peer

import tfagents_lite as rl


def in_short_fits(make_agent, env, steps, fits=100):
    def run(seed):
        agent = make_agent(seed=seed)
        for _ in range(fits):
            agent.fit(env, steps // fits - agent.env_steps % (steps // fits), epochs=1, verbose=0)
        return {"score": agent.evaluate(env, 20, seed=10_000 + 1000 * seed).mean}

    return run


def case(name, env, steps, target, seeds=3, episodes=20, task=None):
    panel = f"{task or env}, {steps // 1000:,}k"
    return Case(panel, name, train_and_score(getattr(rl, name), env, steps, episodes), target, seeds)


def minatar_breakout():
    from minatar.gym import BaseEnv

    return TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 5000)


def their_qrdqn(seed):
    return run_peer("sb3-contrib", ["sb3-contrib==2.9.2", "minatar"], "run_sb3_qrdqn.py", 500_000, seed)


CASES = [
    case("PPO", "CartPole-v1", 100_000, 500, seeds=10),
    case("DQN", "CartPole-v1", 100_000, 500, seeds=10),
    *(
        Case("CartPole-v1, 100 fits of 1k", x, in_short_fits(getattr(rl, x), "CartPole-v1", 100_000), 475, 3)
        for x in ("PPO", "DQN")
    ),
    case("PPO", "Pendulum-v1", 100_000, -200, seeds=6, episodes=100),
    case("DQN", "LunarLander-v3", 100_000, 150),
    case("Rainbow", "LunarLander-v3", 100_000, 200),
    case("SAC", "MountainCarContinuous-v0", 50_000, 90),
    case("PPO", Inventory, 100_000, -140_000, episodes=100, task="Inventory"),
    case("DQN", Inventory, 100_000, -150_000, episodes=100, task="Inventory"),
    case("SAC", partial(Inventory, box=True), 30_000, -140_000, episodes=100, task="Inventory"),
    case("PPO", "LunarLander-v3", 1_000_000, 250, seeds=5),
    case("PPO", "BipedalWalker-v3", 1_000_000, 250, seeds=5),
    case("PPO", "HalfCheetah-v5", 1_000_000, 4000, episodes=10),
    case("PPO", "Hopper-v5", 1_000_000, 2500, episodes=10),
    case("SAC", "HalfCheetah-v5", 100_000, 5500, episodes=10),
    case("TQC", "HalfCheetah-v5", 100_000, 6000, episodes=10),
    *(case(x, minatar_breakout, 500_000, None, episodes=50, task="MinAtar Breakout") for x in ("Rainbow", "DQN")),
    Case("MinAtar Breakout, 500k", "sb3-contrib's QR-DQN", their_qrdqn, seeds=3),
]

if __name__ == "__main__":
    main("scoreboard", CASES)

"""Whether running replay updates in groups, as is the default on host envs, costs any learning.

It trains on the in-graph twins, where many seeds are cheap, with the host's `rollout_steps` and with 1.
"""

import functools

from harness import Case, main, train_and_score

import tfagents_lite as rl

TASKS = [
    (rl.DQN, "CartPole-v1", 150_000, 475, 8, 10),
    (rl.DQN, "Acrobot-v1", 150_000, -100, 8, 10),
    (rl.SAC, "Pendulum-v1", 20_000, -200, 16, 5),
]
CASES = [
    Case(
        f"{agent.__name__} on {env}",
        f"rollout_steps={length}",
        train_and_score(functools.partial(agent, rollout_steps=length), env, steps, 50),
        target,
        seeds,
    )
    for agent, env, steps, target, grouped, seeds in TASKS
    for length in (1, grouped)
]

if __name__ == "__main__":
    main("grouped", CASES)

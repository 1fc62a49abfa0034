"""PPO and A2C with default arguments on the classic-control tasks."""

from harness import Case, main, train_and_score

import tfagents_lite as rl

CASES = [
    Case("CartPole-v1", "PPO, 100k steps", train_and_score(rl.PPO, "CartPole-v1", 100_000, 100), 475),
    Case("Acrobot-v1", "PPO, 200k steps", train_and_score(rl.PPO, "Acrobot-v1", 200_000, 100), -100),
    Case("Pendulum-v1", "PPO, 500k steps", train_and_score(rl.PPO, "Pendulum-v1", 500_000, 100), -250),
    Case("CartPole-v1", "A2C, 500k steps", train_and_score(rl.A2C, "CartPole-v1", 500_000, 100), 475),
]

if __name__ == "__main__":
    main("actor_critic", CASES)

"""Memory and a bonus on the replay agents, each beside the same agent without it; and TD3."""

from functools import partial

import gymnasium as gym
import tensorflow as tf
from harness import Case, main, train_and_score

import tfagents_lite as rl


class ContinuousMemoryChain(rl.envs.MemoryChain):
    """The sign of the last action is the answer."""

    def __init__(self):
        super().__init__(5)
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def step(self, state, action, seed):
        return super().step(state, tf.cast(action[:, 0] > 0, tf.int32), seed)


def case(panel, label, make_agent, env, steps, passes_at=0.9, seeds=5, episodes=100):
    return Case(panel, label, train_and_score(make_agent, env, steps, episodes), passes_at, seeds)


CHAIN, CONTINUOUS, SEA = rl.envs.MemoryChain(5), ContinuousMemoryChain(), rl.envs.DeepSea(14)
CASES = [
    case("Memory chain 5, 20k", "DQN + LSTM", partial(rl.DQN, memory="lstm"), CHAIN, 20_000),
    case("Memory chain 5, 20k", "DQN", rl.DQN, CHAIN, 20_000),
    case("Continuous memory chain 5, 5k", "SAC + GRU", partial(rl.SAC, memory="gru"), CONTINUOUS, 5000),
    case("Continuous memory chain 5, 5k", "SAC", rl.SAC, CONTINUOUS, 5000),
    case("Deep sea 14, 200k", "DQN + RND", lambda seed: rl.DQN(seed=seed, intrinsic=rl.RND()), SEA, 200_000),
    case("Deep sea 14, 200k", "DQN", rl.DQN, SEA, 200_000),
    case("Pendulum-v1, 20k", "TD3", rl.TD3, "Pendulum-v1", 20_000, passes_at=-200, seeds=3, episodes=50),
]

if __name__ == "__main__":
    main("options", CASES)

"""Exploration, memory and the auxiliary tasks, each beside its ablation."""

import dataclasses
import math
from functools import partial

import gymnasium as gym
import keras
from auxiliary_proofs import cell_values, corridor_error, reward_recall
from harness import Case, main
from scoreboard import minatar_breakout

import tfagents_lite as rl
from tfagents_lite.envs import Bandit, DeepSea, MemoryChain


class BlindCartPole(rl.envs.CartPole):
    """CartPole-v1 without its two velocities."""

    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Box(self.observation_space.low[::2], self.observation_space.high[::2])

    def observe(self, state):
        return state[:, ::2]


class KeyCorridorSuccess(gym.RewardWrapper):
    """The task pays only for success, less for a slow one. Evaluation counts successes."""

    def reward(self, reward):
        return float(reward > 0)


def minigrid_image(name):
    import minigrid

    return minigrid.wrappers.ImgObsWrapper(gym.make(f"MiniGrid-{name}-v0"))


key_corridor = partial(minigrid_image, "KeyCorridorS3R2")


def trained(make_agent, env, steps, stop_at=None, episodes=100, scoring_env=None, deterministic=True, **fit_options):
    """Trains until `steps`, or until the training return reaches `stop_at`; then scores on new episodes."""

    def run(seed):
        agent = make_agent(seed=seed)

        def stop_if_solved(epoch, logs):
            agent.stop_training = stop_at is not None and logs["episode_return"] >= stop_at

        stop = keras.callbacks.LambdaCallback(on_epoch_end=stop_if_solved)
        logs = agent.fit(env, steps, epochs=50, callbacks=[stop], verbose=0, **fit_options).history
        result = agent.evaluate(scoring_env or env, episodes, seed=10_000 + 1000 * seed, deterministic=deterministic)
        curve = list(zip(logs["env_steps"], logs["episode_return"], strict=True))
        # A run that stopped early is drawn level from there on.
        curve += [(step, curve[-1][1]) for step in range(steps // 50, steps + 1, steps // 50) if step > curve[-1][0]]
        return {"score": result.mean, "steps": agent.env_steps, "curve": curve}

    return run


def with_rnd(agent, **arguments):
    return lambda seed: agent(seed=seed, intrinsic=rl.RND(), **arguments)


def with_value_replay(weight):
    return lambda seed: rl.A2C(seed=seed, auxiliary=[rl.ValueReplay(weight)])


def panel(title, agents, passes_at, env, steps, ablation_steps=None, **options):
    """The last agent is the ablation. It may have a shorter budget."""
    budgets = [steps] * (len(agents) - 1) + [ablation_steps or steps]
    return [
        Case(title, label, trained(agent, env, budget, **options), passes_at)
        for (label, agent), budget in zip(agents.items(), budgets, strict=True)
    ]


# An ablation gets the settings that the missing part would have brought with it, and the same number of envs.
ppo_without_parts = partial(
    rl.PPO, update_epochs=4, learning_rate=5e-4, gae_lambda=0.95, rollout_size=1024, batch_size=256
)
ppo_without_bonus = partial(ppo_without_parts, normalize_rewards=False, entropy_weight=0.01)
ppo_lstm = partial(rl.PPO, memory="lstm")
MEMORY = {"PPO + LSTM": ppo_lstm, "PPO": ppo_without_parts}
EXPLORERS = {"PPO + RND": with_rnd(rl.PPO), "RANDAL": rl.RANDAL, "PPO": ppo_without_bonus}
A2C_EXPLORERS = {
    "A2C + RND": with_rnd(rl.A2C),
    "A2C + RND + LSTM": with_rnd(rl.A2C, memory="lstm"),
    "A2C": partial(rl.A2C, normalize_rewards=False, entropy_weight=0.001),
}
A2C_PAIR = {label: A2C_EXPLORERS[label] for label in ("A2C + RND", "A2C")}
GAMBLERS = {"LSTM + previous action and reward": partial(ppo_lstm, previous_action_reward=True), "LSTM": ppo_lstm}
LOCKSMITHS = {
    "PPO + RND, first visits": lambda seed: rl.PPO(seed=seed, intrinsic=rl.RND(first_visits=True)),
    "PPO + RND": with_rnd(rl.PPO),
    "PPO": ppo_without_bonus,
}
KEY_SCORING = {"scoring_env": lambda: KeyCorridorSuccess(key_corridor()), "deterministic": False, "episodes": 20}


def steps_to(score, make_agent, env, budget):
    """The steps until the training return reaches `score`. Fewer is better."""

    def run(seed):
        result = trained(make_agent, env, budget, stop_at=score, episodes=1, num_envs=16)(seed)
        return {"score": result["steps"] if result["curve"][-1][1] >= score else math.inf}

    return run


RACERS = {"A2C": rl.A2C, "UNREAL": rl.UNREAL, "PPO + RND": with_rnd(rl.PPO), "RANDAL": rl.RANDAL}
RACES = {
    "DoorKey-5x5, steps to 0.8": (0.8, partial(minigrid_image, "DoorKey-5x5"), 100_000),
    "MinAtar Breakout, steps to 4": (4, minatar_breakout, 200_000),
}

CASES = [
    *panel("Deep sea 20", EXPLORERS, 0.9, DeepSea(20), 1_000_000, 200_000, stop_at=0.9, episodes=1, num_envs=32),
    *panel("Deep sea 12", A2C_EXPLORERS, 0.9, DeepSea(12), 1_000_000, 300_000, stop_at=0.9, episodes=1, num_envs=32),
    # Chance alone finds the treasure of size 12, so this size tells the bonus from its ablation.
    *panel("Deep sea 20, A2C", A2C_PAIR, 0.9, DeepSea(20), 1_000_000, stop_at=0.9, episodes=1, num_envs=32),
    *panel("Memory chain 5", MEMORY, 0.9, MemoryChain(5), 100_000, 30_000, stop_at=0.95, num_envs=32),
    *panel(
        "CartPole, no velocities", MEMORY, 475, BlindCartPole(), 300_000, 200_000, stop_at=490, episodes=10, num_envs=32
    ),
    *panel("Bandit", GAMBLERS, 9, Bandit(), 300_000, 50_000, stop_at=9.3),
    Case("Recall of rare rewards", "skewed sampling", reward_recall(0.5), 0.9),
    Case("Recall of rare rewards", "uniform sampling", reward_recall(None), 0.9),
    Case("Cell Q-values, R^2", "PixelControl", cell_values(late=False), 0.9),
    Case("Cell Q-values, R^2", "reward one step late", cell_values(late=True), 0.9),
    Case("Corridor, value error", "ValueReplay", corridor_error(with_value_replay(1))),
    Case("Corridor, value error", "weight 0", corridor_error(with_value_replay(0))),
    *(
        Case(title, label, steps_to(score, agent, env, budget), seeds=3)
        for title, (score, env, budget) in RACES.items()
        for label, agent in RACERS.items()
    ),
    *(
        dataclasses.replace(case, seeds=3)
        for case in panel(
            "KeyCorridorS3R2", LOCKSMITHS, 0.8, key_corridor, 160_000, stop_at=0.8, num_envs=32, **KEY_SCORING
        )
    ),
]

if __name__ == "__main__":
    main("sparse", CASES)

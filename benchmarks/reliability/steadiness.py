"""What must stay level: memory over many predictions and agents, and the cost of a step as a run grows."""

import argparse
import gc
import statistics
import time

import gymnasium as gym
import numpy as np
import psutil
import tensorflow as tf

import tfagents_lite as rl


def megabytes():
    gc.collect()
    return round(psutil.Process().memory_info().rss / 2**20)


def microseconds(call, count):
    call()
    started = time.perf_counter()
    for _ in range(count):
        call()
    return 1e6 * (time.perf_counter() - started) / count


def trained(steps=1024, num_envs=8, env="CartPole-v1", seed=0):
    agent = rl.PPO(seed=seed, rollout_steps=128, update_epochs=4, batch_size=32 * num_envs)
    agent.fit(env, steps, num_envs=num_envs, verbose=0)
    return agent


def predictions():
    agent, sizes, memory = trained(), np.random.default_rng(0).integers(1, 65, 100_000), []
    for count, size in enumerate(sizes, 1):
        agent.predict(np.zeros((size, 4), np.float32))
        memory += [megabytes()] if count % 20_000 == 0 else []
    print("MB after every 20,000 predictions of 1 to 64 observations:", memory)


def agents():
    for place, env in [("in-graph", "CartPole-v1"), ("host", lambda: gym.make("CartPole-v1"))]:
        memory = [trained(env=env, seed=seed).env_steps and megabytes() for seed in range(30)]
        print(f"MB after every 5 {place} agents that were trained and dropped:", memory[4::5])


def sweep():
    import optuna

    def objective(trial):
        numbers = {"gamma": trial.suggest_float("gamma", 0.9, 1), "learning_rate": trial.suggest_float("rate", 0, 0.01)}
        logs = rl.PPO(seed=trial.number, **numbers).fit(lambda: gym.make("CartPole-v1"), 512, verbose=0).history
        if trial.number % 20 == 0:
            print(f"After trial {trial.number}: {megabytes()} MB", flush=True)
        return logs["episode_return"][-1]

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0)).optimize(objective, 301)


def timing():
    agent, observation = trained(), np.zeros(4, np.float32)
    policy, inputs = agent.built_learner.policy, agent.built_learner.policy.zero_inputs(1)
    greedy = tf.function(lambda x: policy.step(inputs._replace(observation=x), None).action, autograph=False)
    concrete = greedy.get_concrete_function(inputs.observation)
    calls = [lambda: agent.predict(observation), lambda: concrete(inputs.observation)]
    ours, bare = np.median([[microseconds(call, 300) for call in calls] for _ in range(11)], axis=0)
    print(f"predict: {ours:.0f} us; a bare concrete function on a ready tensor: {bare:.0f} us")
    for agent, num_envs, steps in [(agent, 8, 102_400), (agent, 8, 1_024_000), (trained(1, 80), 80, 1_024_000)]:  # noqa: B020
        logs = agent.fit("CartPole-v1", steps, num_envs=num_envs, epochs=3, verbose=0).history
        print(f"{num_envs} envs, {steps:,} steps: {1e6 / statistics.median(logs['steps_per_second']):.2f} us a step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["predictions", "agents", "sweep", "timing"])
    globals()[parser.parse_args().part]()

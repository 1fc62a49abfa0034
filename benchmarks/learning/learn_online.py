"""`online`, with rewards that come up to 500 requests late and shuffled, beside `fit` on the same task."""

import heapq
import time

import gymnasium as gym
import numpy as np
from harness import Case, main, train_and_score

import tfagents_lite as rl

MOST_DELAY, EPISODES_AT_ONCE = 500, 8


def serve(live, make_env, requests, seed, on_request=None):
    """Plays several episodes in turns. Returns the seconds that each `act` took."""
    generator, envs = np.random.default_rng(seed), [make_env() for _ in range(EPISODES_AT_ONCE)]
    playing = [(index, env.reset(seed=100 * seed + index)[0]) for index, env in enumerate(envs)]
    late, seconds = [], np.ones(requests)
    for request in range(requests):
        env, (episode, observation) = envs[request % len(envs)], playing[request % len(envs)]
        started = time.perf_counter()
        action, ticket = live.act(observation, episode=episode)
        seconds[request] = time.perf_counter() - started
        observation, reward, terminated, truncated, _ = env.step(action)
        due = request + int(generator.integers(MOST_DELAY + 1))
        heapq.heappush(late, (due, ticket, reward, observation, terminated, truncated))
        playing[request % len(envs)] = (
            (-1 - request, env.reset()[0]) if terminated or truncated else (episode, observation)
        )
        while late and (late[0][0] <= request or request == requests - 1):
            live.observe(*heapq.heappop(late)[1:])
        if on_request:
            on_request(request)
    return seconds


def online(make_agent, make_env, steps):
    def run(seed):
        agent, env = make_agent(seed=seed), make_env()
        with agent.online(env.observation_space, env.action_space, steps=steps) as live:
            serve(live, make_env, steps, seed)
        return {"score": agent.evaluate(make_env, 20, seed=10_000 + 1000 * seed).mean}

    return run


TASKS = [
    ("CartPole-v1", lambda: gym.make("CartPole-v1"), rl.PPO, 30_000),
    ("Acrobot-v1", lambda: gym.make("Acrobot-v1"), rl.DQN, 30_000),
]
CASES = [
    Case(f"{task}, {agent.__name__}, {steps:,} steps", label, how(agent, make_env, steps), seeds=3)
    for task, make_env, agent, steps in TASKS
    for label, how in {"online": online, "fit": train_and_score}.items()
]

if __name__ == "__main__":
    main("online", CASES)

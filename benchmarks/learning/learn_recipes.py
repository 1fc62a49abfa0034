"""Scores the recipes, for `scores` in recipes.toml. Choose some with --only: the Atari ones take days on a CPU."""

import gymnasium as gym
from harness import Case, main, train_and_score

import tfagents_lite as rl
from tfagents_lite.agents import recipes


def case(agent, pattern):
    env = pattern.replace("*", "Pong")
    recipe = rl.recipe(agent, env)

    def make_agent(seed):
        return getattr(rl, agent)(seed=seed, **rl.recipe(agent, env).arguments)

    run = train_and_score(make_agent, env, recipe.steps, 100, num_envs=recipe.num_envs)
    solved = gym.spec(env).reward_threshold if env in gym.registry else None
    return Case(env, f"{agent}, {recipe.steps:,} steps", run, solved)


if __name__ == "__main__":
    main("recipes", [case(agent, pattern) for agent, envs in recipes.table().items() for pattern in envs])

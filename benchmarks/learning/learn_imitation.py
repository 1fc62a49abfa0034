"""GAIL with default arguments: in an env from 20 expert episodes, and from a generated log of a known system."""

import functools

import experts
import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
from harness import Case, main, train_and_score

import tfagents_lite as rl

LOG_STEPS = 300_000


@functools.cache
def expert_episodes(env):
    expert = rl.PPO(seed=0)
    expert.fit(env, 100_000, verbose=0)
    print(f"The expert's episodes on {env}: {expert.evaluate(env, 20, seed=0)}", flush=True)
    return rl.Log.record(expert, env, 20, seed=0)


def imitate(env):
    return train_and_score(lambda seed: rl.GAIL(demonstrations=expert_episodes(env), seed=seed), env, 300_000)


@functools.cache
def thinned_hopper():
    """Every 20th step of 4 episodes, as in GAIL's paper."""
    expert = experts.trained("Hopper-v5")
    whole = rl.Log.record(expert, "Hopper-v5", 4, seed=0)
    print(f"The expert on Hopper: {expert.evaluate('Hopper-v5', 10, seed=10_000)}", flush=True)
    rows = {"terminated": whole.terminated[::20], "action_space": whole.action_space}
    return rl.Log.from_arrays(whole.observations[::20], whole.actions[::20], **rows)


def clone_hopper(seed):
    agent = rl.BC(seed=seed)
    agent.fit(thinned_hopper(), verbose=0)
    return {"score": agent.evaluate("Hopper-v5", 10, seed=10_000 + 1000 * seed).mean}


def imitate_hopper(seed):
    return rl.GAIL(demonstrations=thinned_hopper(), seed=seed)


# The known system. A state is a 3-way category, two bits and one number, and there are two actions.
OBSERVATION_SPACE = gym.spaces.Dict(
    kind=gym.spaces.Discrete(3), bits=gym.spaces.MultiBinary(2), level=gym.spaces.Box(-np.inf, np.inf, ())
)
NEXT_KIND = np.array(  # [action, kind, next kind]
    [[[0.7, 0.2, 0.1], [0.3, 0.6, 0.1], [0.1, 0.3, 0.6]], [[0.2, 0.7, 0.1], [0.1, 0.2, 0.7], [0.6, 0.1, 0.3]]]
)
BITS, LEVEL_STD = np.array([0.95, 0.05]), 0.5


def chance_of_action_1(state):
    return 1 / (1 + np.exp(-(np.array([-1.5, 0.0, 1.5])[state["kind"]] - 0.8 * state["level"])))


def mean_level(state, action):
    return 0.6 * state["level"] + action - 0.5


def true_log_prob(state, action, after):
    kind = np.log(NEXT_KIND[action, state["kind"], after["kind"]])
    bits = np.log(np.where(after["bits"], BITS, 1 - BITS)).sum(axis=1)
    level = -0.5 * ((after["level"] - mean_level(state, action)) / LEVEL_STD) ** 2
    return kind + bits + level - np.log(LEVEL_STD * np.sqrt(2 * np.pi))


def true_steps(episodes, seed):
    """States, actions, next states and episode ids of episodes of 10 steps."""
    random = np.random.default_rng(seed)

    def draw(kind_chances, mean):
        return {
            "kind": (random.random((episodes, 1)) > kind_chances.cumsum(axis=-1)[..., :-1]).sum(axis=1),
            "bits": (random.random((episodes, 2)) < BITS).astype(np.int8),
            "level": random.normal(mean, LEVEL_STD, episodes).astype(np.float32),
        }

    state, steps = draw(np.array([0.6, 0.3, 0.1]), 0.0), []
    for _ in range(10):
        action = (random.random(episodes) < chance_of_action_1(state)).astype(np.int64)
        after = draw(NEXT_KIND[action, state["kind"]], mean_level(state, action))
        steps.append((state, action, after, np.arange(episodes)))
        state = after
    return tf.nest.map_structure(lambda *rows: np.concatenate(rows), *steps)


def total_variations(agent, seed):
    """Of the policy and of the whole next state, each averaged over 50,000 fresh steps of the true system."""
    state, action, after, _ = true_steps(5000, 10_000 + seed)
    policy = np.abs(agent.estimates(state)["probabilities"][:, 1] - chance_of_action_1(state)).mean()
    model = agent.built_learner.transitions
    sample = model.codec.from_env(model.outcome(state, after))
    learnt = model.distribution(state, action).log_prob(sample).numpy() - np.log(model.scaling.std.numpy()).sum()
    # TV(p, q) = E_p[max(0, 1 - q / p)]
    return {
        "policy": policy,
        "transitions": np.maximum(0, 1 - np.exp(learnt - true_log_prob(state, action, after))).mean(),
    }


@functools.cache
def learn_from_log(seed, warm_start):
    """The total variations before the first adversarial update, and after the last."""
    state, action, after, episodes = true_steps(500, seed)
    log = rl.Log.from_arrays(state, action, next_observations=after, episodes=episodes)
    agent, first = rl.GAIL(demonstrations=log, seed=seed, warm_start=warm_start), {}
    before = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: first.update(total_variations(agent, seed)))
    agent.fit(steps=LOG_STEPS, epochs=1, callbacks=[before], verbose=0)
    return {"before": first, "after": total_variations(agent, seed)}


def from_log(label, warm_start, moment, target=None):
    """The harness wants higher scores, so a score is 1 minus the total variation."""

    def case(part):
        def run(seed):
            return {"score": 1 - learn_from_log(seed, warm_start)[moment][part]}

        return Case(f"Known system, 1 - TV of the {part}", label, run, target)

    return [case("policy"), case("transitions")]


CASES = [
    Case("CartPole-v1", "GAIL, 300k steps", imitate("CartPole-v1"), 475),
    Case("Acrobot-v1", "GAIL, 300k steps", imitate("Acrobot-v1"), -110),
    Case("Hopper-v5", "GAIL, 400k steps", train_and_score(imitate_hopper, "Hopper-v5", 400_000, 10), seeds=3),
    Case("Hopper-v5", "BC", clone_hopper, seeds=3),
    *from_log("GAIL with the warm start", True, "after", 0.9),
    *from_log("maximum likelihood alone", True, "before"),
    *from_log("GAIL from scratch", False, "after", 0.9),
    *from_log("untrained", False, "before"),
]

if __name__ == "__main__":
    main("imitation", CASES)

"""The Q-learning agents on the classic-control tasks, the exploration chains and MinAtar."""

import functools

import keras
import numpy as np
import plain_quota
import tensorflow as tf
from chains import Chain, NoisyChain
from harness import Case, main, train_and_score

import tfagents_lite as rl
from tfagents_lite.algorithms.quota import QUOTALearner
from tfagents_lite.checks import require
from tfagents_lite.models.q_networks import epsilon_greedy
from tfagents_lite.schedules import Linear

CHAIN_CAP = 100_000


def traced_once(make_agent):
    """Tracing takes as long as training here, so each later seed's fresh agent is poured into the first."""
    agents = []

    def make(seed):
        agents[1:] = [make_agent(seed=seed)]
        first, fresh = agents[0], agents[-1]
        if first is not fresh:
            fresh.build_from_config(first.get_build_config())
            ours, theirs = ([*x.weights, *x.optimizer.variables, *x._counters().values()] for x in agents)
            for variable, initial in zip(ours, theirs, strict=True):
                variable.assign(initial)
            if replay := first._trainer.experience.buffer:
                replay.ring.written.assign(0)
                replay.ring.oldest.assign(0)
        return first

    return make


def classic(label, make_agent, steps):
    return [
        Case(env, label, train_and_score(traced_once(make_agent), env, steps, episodes), target)
        for env, target, episodes in [("CartPole-v1", 475, 20), ("Acrobot-v1", -100, 100)]
    ]


mountain_car = functools.partial(
    rl.DQN, exploration=rl.ParameterNoise(Linear(1.0, 0.05, 50_000)), target_update_every=250
)


def on_long_chain(exploration):
    """2,000 episodes, with the same network and schedule for either kind of exploration."""
    settings = {"hidden_units": (16, 16), "normalize_observations": False}
    agent = functools.partial(rl.DQN, exploration=exploration(Linear(1.0, 0.1, 10_000)), **settings)
    return train_and_score(traced_once(agent), Chain(40), 96_000, episodes=1)


@functools.cache
def tabular_quota(env):
    """QUOTA as a table of 3 quantiles that starts at zero and learns from each step once, and its `rule`.

    A rule that is not all zeros weights the quantiles to act on, in place of the options.
    """
    rule = tf.Variable([0.0] * 3)

    class Learner(QUOTALearner):
        def make_network(self, *args, **kwargs):
            network = super().make_network(*args, **kwargs)
            (table,), by_options = network.head, network.decide
            table.kernel.assign(tf.zeros(table.kernel.shape))
            table.bias.trainable = False

            def decide(outputs, inputs, noise, epsilon):
                decision = by_options(outputs, inputs, noise, epsilon)
                scores = tf.reduce_sum(network.quantiles(outputs)[:, :, 0] * rule, axis=2)
                fixed = epsilon_greedy(scores, (), None if noise is None else noise[:, -3:], epsilon)
                sample = tf.where(tf.reduce_any(rule != 0), fixed, decision.sample)
                return decision._replace(sample=sample)

            network.decide = decide
            return network

    class TabularQUOTA(rl.QUOTA):
        learner = Learner

    quota = {"quantiles": 3, "options": 3, "termination_probability": 0, "option_epsilon": 0.1, "gamma": 1}
    table = {"hidden_units": (), "dueling": False, "target_update_every": None, "max_grad_norm": None}
    table["normalize_rewards"] = False
    online = dict.fromkeys(["replay_capacity", "batch_size", "train_every", "n_step"], 1) | {"warmup_steps": 0}

    def make(seed):
        parts = {"exploration": rl.EpsilonGreedy(0.1), "optimizer": keras.optimizers.SGD(0.1)}
        return TabularQUOTA(seed=seed, **quota, **table, **online, **parts)

    return traced_once(make), rule


def steps_to_solve(weights, env):
    """The steps until advancing has the higher mean value in every state, looked at after each 50% more."""

    def run(seed):
        make_agent, rule = tabular_quota(env)
        rule.assign(weights)
        agent = make_agent(seed)
        for total in np.geomspace(100, CHAIN_CAP, 18).round():
            agent.fit(env, total - agent.env_steps, num_envs=1, epochs=1, verbose=0)
            quitting, advancing = agent.estimates(np.arange(env.size))["q_values"].T
            if (advancing > quitting).all():
                return {"score": agent.env_steps}
        return {"score": np.inf}

    return run


def minatar(seed):
    env = functools.partial(require("minatar.gym", "benchmarks").BaseEnv, "breakout", use_minimal_action_set=True)
    agent = functools.partial(
        rl.SyncDQN,
        hidden_units=(),
        layer_norm=True,
        target_update_every=None,
        td_lambda=0.65,
        normalize_rewards=False,
        exploration=rl.EpsilonGreedy(Linear(1.0, 0.02, 100_000)),
        batch_size=128,
        learning_rate=Linear(1e-3, 1e-4, 400_000),
    )
    return train_and_score(agent, env, 400_000, episodes=50)(seed)


NOISY_CHAINS = {
    "Chain 1, 6 states": NoisyChain(6, quit=(0.0, 0.0), advance=(0.0, 1.0)),
    "Chain 2, 6 states": NoisyChain(6, quit=(0.0, 0.2), advance=(-0.1, 0.0)),
    "Chain 2, 8 states": NoisyChain(8, quit=(0.0, 0.2), advance=(-0.1, 0.0)),
}
RULES = {"QUOTA": [0, 0, 0], "mean": [1, 1, 1], "optimistic": [0, 0, 1], "pessimistic": [1, 0, 0]}
CASES = [
    *classic("DQN", rl.DQN, 150_000),
    *classic("QRDQN", rl.QRDQN, 150_000),
    *classic("QUOTA", rl.QUOTA, 150_000),
    *classic("SyncDQN", rl.SyncDQN, 1_000_000),
    *classic("SyncDQN with replay", functools.partial(rl.SyncDQN, replay_capacity=100_000), 1_000_000),
    Case(
        "MountainCar-v0", "DQN, tuned", train_and_score(traced_once(mountain_car), "MountainCar-v0", 150_000, 100), -120
    ),
    Case("40-state chain", "ParameterNoise", on_long_chain(rl.ParameterNoise), 10),
    Case("40-state chain", "EpsilonGreedy", on_long_chain(rl.EpsilonGreedy), 10),
    *(
        Case(name, label, steps_to_solve(rule, env))
        for name, env in NOISY_CHAINS.items()
        for label, rule in RULES.items()
    ),
    *(
        Case(
            name, "plain loop", lambda seed, x=env: {"score": plain_quota.steps_to_solve(x, seed, CHAIN_CAP)}, seeds=10
        )
        for name, env in NOISY_CHAINS.items()
    ),
    Case("MinAtar Breakout", "PQN, 400k steps", minatar, seeds=1),
]

if __name__ == "__main__":
    main("q_learning", CASES)

"""`check_agent` passes our agents, and fails on each fault that is planted in one."""

import catalog
import keras
import numpy as np
import probes
import pytest
import tensorflow as tf

import tfagents_lite as rl
from tfagents_lite.testing import agent_checks
from tfagents_lite.testing.agent_checks import OPTIONS, check_learning, check_options, supported_options

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # A fit that does not learn says so.

PAIRS = [(name, option) for name in catalog.AGENTS for option in OPTIONS]
LEGAL = [(name, option) for name, option in PAIRS if option in supported_options(getattr(rl, name))]


@pytest.mark.parametrize(("name", "source"), catalog.AGENTS_AND_SOURCES)
def test_our_agents_train_save_load_and_export_with_all_their_options_together(name, source):
    check_options(getattr(rl, name), {}, source)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "option"), LEGAL)
def test_each_option_alone_trains_saves_loads_and_exports(name, option):
    check_options(getattr(rl, name), {}, "env", [option])


@pytest.mark.parametrize(("name", "option"), [pair for pair in PAIRS if pair not in LEGAL])
def test_any_other_option_is_refused_before_the_first_step(name, option):
    env = probes.Constant(catalog.simple_actions(name))
    with pytest.raises(ValueError, match=option):
        catalog.small(name, lambda: probes.Constant(env.action_space), **OPTIONS[option]()).fit(env, 8)
    assert env.steps == 0


@pytest.fixture
def impatient(monkeypatch):
    """Twice what the sound agents need, or more."""
    monkeypatch.setattr(agent_checks, "MOST_STEPS", 50_000)
    monkeypatch.setattr(agent_checks, "MOST_UPDATES", 1000)


def with_learner(agent_class, learner):
    return type("Broken", (agent_class,), {"learner": learner})


class Unseeded(rl.A2C.learner):
    def loss(self, batch):
        return super().loss(batch) + np.random.normal() * tf.reduce_sum(self.policy.actor.layers[0].kernel)


class IdleOnLogs(rl.IQL.learner):
    def learn_from_log(self, batch):
        pass


class ClonesTheOpposite(rl.BC.learner):
    def learn_from_log(self, batch):
        steps = batch.trajectory
        super().learn_from_log(batch._replace(trajectory=steps._replace(action=tf.maximum(1 - steps.action, 0))))


@pytest.mark.parametrize(
    ("agent_class", "learner", "message"),
    [
        (rl.A2C, Unseeded, "in an env: the same seed gave other weights"),
        (rl.IQL, IdleOnLogs, "on a log: a fit took no gradient step"),
        (rl.BC, ClonesTheOpposite, "learning on a log: .* answers a cue 0% right"),
    ],
)
def test_it_names_the_source_and_the_fault(agent_class, learner, message, impatient):
    with pytest.raises(AssertionError, match=message):
        rl.testing.check_agent(with_learner(agent_class, learner))


class WrongSign(rl.A2C.learner):
    def policy_loss(self, distribution, steps):
        return -super().policy_loss(distribution, steps)


class EndsAtTheLimit(rl.A2C.learner):
    def endings(self, rollout):
        return rollout.trajectory.ended


class WrongSignOnLogs(rl.IQL.learner):
    def learn_from_log(self, batch):
        super().learn_from_log(batch.with_extras(reward_sum=-batch.folded().extras["reward_sum"]))


class OnlyClones(rl.BC.learner):
    def policy_loss(self, distribution, steps):
        return 0 * super().policy_loss(distribution, steps)


@pytest.mark.parametrize(
    ("agent_class", "learner", "source", "message"),
    [
        (rl.A2C, WrongSign, "env", "answers a cue 0% right"),
        (rl.A2C, EndsAtTheLimit, "env", "as if a time limit were an ending"),
        (rl.IQL, WrongSignOnLogs, "log", "answers a cue 0% right"),
        (rl.BC, OnlyClones, "env", "answers a cue"),
    ],
)
def test_the_check_of_learning_fails(agent_class, learner, source, message, impatient):
    with pytest.raises(AssertionError, match=message):
        check_learning(with_learner(agent_class, learner), {}, source)


class Softmax(rl.Policy):
    """Written from the base classes alone, as is its learner, with layers that have no names."""

    def __init__(self, torso):
        super().__init__(torso)
        self.logits, self.critic = (
            keras.Sequential([keras.Input((torso.size,)), keras.layers.Dense(32), keras.layers.Dense(outputs)])
            for outputs in (self.codec.width, 1)
        )

    def choose(self, features, inputs, noise):
        gumbel = 0.0 if noise is None else -tf.math.log(-tf.math.log(noise))
        return tf.argmax(self.logits(features) + gumbel, axis=1, output_type=tf.int32), self.estimate(features)

    def estimate(self, features):
        return {"value": self.critic(features)[:, 0] * self.value_scale}


class OneStepActorCritic(rl.Learner):
    policy_type = Softmax

    def setup(self):
        self.policy = self.policy_type(self.torso)

    def loss(self, batch):
        features, steps, critic = self.torso.encode(batch), batch.folded(), self.policy.critic
        later = tf.where(steps.trajectory.terminated, 0.0, critic(self.torso.encode_successors(batch))[:, 0])
        target = self.streams.mix(steps.extras["rewards"]) + self.settings.gamma * later
        error = tf.stop_gradient(target) - critic(features)[:, 0]
        surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(steps.action, self.policy.logits(features))
        return batch.mean(surprise * tf.stop_gradient(error) + tf.square(error))


class Own(rl.Agent):
    learner = OneStepActorCritic
    supports = rl.Supports("discrete", refuses={"action_mask": "it would ignore the mask"})


def test_an_algorithm_from_the_base_classes_passes_but_not_if_it_claims_masks_that_it_ignores():
    rl.testing.check_agent(Own)
    with pytest.raises(AssertionError, match="not legal"):
        rl.testing.check_agent(type("Careless", (Own,), {"supports": rl.Supports("discrete")}))


@pytest.mark.parametrize(
    ("estimate", "message"),
    [
        (lambda policy, features: {}, 'no estimate named "value"'),
        (lambda policy, features: {"value": 1000 + features[:, 0]}, r"at \d+\.\d, though they are worth 10\.0"),
    ],
    ids=["none", "too high"],
)
def test_a_policy_must_give_the_value_that_it_has(estimate, message, impatient):
    policy_type = type("Misjudging", (Softmax,), {"estimate": estimate})
    learner = type("Learner", (OneStepActorCritic,), {"policy_type": policy_type})
    with pytest.raises(AssertionError, match=message):
        check_learning(with_learner(Own, learner), {}, "env")

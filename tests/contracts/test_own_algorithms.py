"""The public seam: what an agent declares, `check_agent`, and learners that users write."""

import ast
import runpy
from pathlib import Path

import catalog
import keras
import numpy as np
import probes
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import tfagents_lite as rl
from tfagents_lite.testing import agent_checks
from tfagents_lite.testing.agent_checks import OPTIONS, check_options, supported_options

ROOT = Path(__file__).parents[2]
PAIRS = [(name, option) for name in catalog.AGENTS for option in OPTIONS]
LEGAL = [(name, option) for name, option in PAIRS if option in supported_options(getattr(rl, name))]


@pytest.mark.parametrize("name", [catalog.swept(name) for name in catalog.EVERY_AGENT])
def test_our_agents_train_save_load_and_export_with_all_their_options_together(name):
    check_options(getattr(rl, name), {})


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", catalog.EVERY_AGENT)
def test_our_agents_pass_the_check_of_learning(name):
    agent_checks.check_learning(getattr(rl, name), {})


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "option"), LEGAL)
def test_each_option_alone_trains_saves_loads_and_exports(name, option):
    check_options(getattr(rl, name), {}, [option])


@pytest.mark.parametrize(("name", "option"), [pair for pair in PAIRS if pair not in LEGAL])
def test_any_other_option_is_refused_before_the_first_step(name, option):
    env = probes.Constant(catalog.simple_actions(name))
    with pytest.raises(ValueError, match=option):
        catalog.small(name, lambda: probes.Constant(env.action_space), **OPTIONS[option]()).fit(env, 8)
    assert env.steps == 0


@pytest.mark.parametrize("actions", [Discrete(2), MultiDiscrete([2, 2]), Box(-1, 1, (1,))], ids=str)
def test_other_action_spaces_are_refused_with_the_name_of_an_agent_that_takes_them(actions):
    for name in [name for name in catalog.AGENTS if not catalog.accepts(name, actions)]:
        with pytest.raises(ValueError, match=f"{name} needs .* use .*PPO"):
            getattr(rl, name)().fit(probes.Constant(actions), 8)


def test_td3_uses_only_public_names():
    tree = ast.parse((ROOT / "tfagents_lite/algorithms/td3.py").read_text())
    imported = [x.module for x in ast.walk(tree) if isinstance(x, ast.ImportFrom)]
    imported += [name.name for x in ast.walk(tree) if isinstance(x, ast.Import) for name in x.names]
    assert [name for name in imported if name.startswith("tfagents_lite")] == ["tfagents_lite"]
    assert [x.attr for x in ast.walk(tree) if isinstance(x, ast.Attribute) and x.attr.startswith("_")] == ["__init__"]


def test_a_term_added_to_ppos_loss_is_trained_logged_and_saved_with_its_argument(tmp_path):
    kind = runpy.run_path(str(ROOT / "examples/own_loss_term.py"))["SmoothPPO"]

    def trained(smoothness):
        agent = kind(seed=0, smoothness=smoothness, hidden_units=(), learning_rate=0.01, rollout_steps=32)
        return agent, agent.fit(rl.testing.probes.Cue(Box(-1, 1, (1,))), 4096, epochs=2, verbose=0).history["jerk"][-1]

    (agent, jerk), (_, free_jerk) = trained(10.0), trained(0.0)
    assert jerk < 0.1 * free_jerk
    agent.save(tmp_path / "agent.keras")
    assert type(loaded := rl.load(tmp_path / "agent.keras")) is kind and loaded.settings.smoothness == 10
    with pytest.raises(ValueError, match="smoothness"):
        kind(smoothness=-1)


class Upside(rl.A2C.learner):
    def policy_loss(self, distribution, steps):
        return -super().policy_loss(distribution, steps)


class Mortal(rl.A2C.learner):
    def endings(self, rollout):
        return rollout.trajectory.ended


class Unseeded(rl.A2C.learner):
    def loss(self, batch):
        return super().loss(batch) + np.random.normal() * tf.reduce_sum(self.policy.actor.layers[0].kernel)


@pytest.mark.parametrize(
    ("broken", "named"),
    [
        pytest.param(Upside, "answers a cue", marks=pytest.mark.exhaustive),
        pytest.param(Mortal, "time limit", marks=pytest.mark.exhaustive),
        (Unseeded, "seed"),
    ],
)
def test_check_agent_names_what_a_broken_learner_gets_wrong(broken, named, monkeypatch):
    class Broken(rl.A2C):
        learner = broken

    monkeypatch.setattr(agent_checks, "_MOST_STEPS", 50_000)
    with pytest.raises(AssertionError, match=named):
        agent_checks.check_learning(Broken, {}) if broken is not Unseeded else rl.testing.check_agent(Broken)


class Reinforce(rl.Learner):
    """Written from the base classes alone, with layers that have no names."""

    def setup(self):
        self.policy = Softmax(self.torso)

    def loss(self, batch):
        logits, steps = self.policy.logits(self.torso.encode(batch)), batch.folded()
        surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(steps.action, logits)
        return batch.mean(surprise * self.streams.mix(steps.extras["rewards"]))


class Softmax(rl.Policy):
    def __init__(self, torso):
        super().__init__(torso)
        self.logits = keras.Sequential(
            [keras.Input((torso.size,)), keras.layers.Dense(8), keras.layers.Dense(self.codec.width)]
        )

    def choose(self, features, inputs, noise):
        gumbel = 0.0 if noise is None else -tf.math.log(-tf.math.log(noise))
        return tf.argmax(self.logits(features) + gumbel, axis=1, output_type=tf.int32), {}


@pytest.mark.exhaustive
def test_an_algorithm_from_the_base_classes_passes_but_not_if_it_claims_masks_that_it_ignores():
    class Careless(rl.Agent):
        learner, supports = Reinforce, rl.Supports("discrete")

    class Honest(Careless):
        supports = rl.Supports("discrete", refuses={"action_mask": "it would ignore the mask"})

    rl.testing.check_agent(Honest)
    with pytest.raises(AssertionError, match="not legal"):
        rl.testing.check_agent(Careless)


def test_mistakes_in_writing_an_agent_are_named():
    with pytest.raises(TypeError, match=r"subclass of rl\.Learner"):
        type("Wrong", (rl.PPO,), {"learner": rl.PPO})
    with pytest.raises(NotImplementedError, match="must write setup"):
        type("Empty", (rl.Agent,), {})().fit(probes.Constant(), 8)
    with pytest.raises(TypeError, match="needs a type annotation"):
        type("Bare", (rl.Settings,), {"gamma": 0.5})

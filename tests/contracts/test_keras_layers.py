"""A user's Keras layers and habits behave as in Keras, or `fit` says by name that they do not."""

import copy
import warnings

import catalog
import internals
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete
from keras import layers
from probes import AnySpaces

import tfagents_lite as rl
from tfagents_lite.compiling import devices

KINDS = pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def env_for(name, observations=None):
    space = observations or Box(4, 6, (2,))
    return lambda: AnySpaces(space, catalog.simple_actions(name), reward=lambda action: float(np.sum(action)))


def fitted(name, *stack, observations=None, steps=32, **arguments):
    encoder = {"encoder": keras.Sequential(list(stack))} if stack else {}
    return catalog.fitted(name, env_for(name, observations), steps, **encoder | arguments)


def fit_again(agent, steps=32, **options):
    return agent.fit(env_for(agent.name), steps, num_envs=2, epochs=1, verbose=0, **options).history


def same(first, second):
    return all(map(np.array_equal, first, second)) and len(first) == len(second)


class Costly(keras.Layer):
    def call(self, inputs):
        self.add_loss(1000 + 0 * tf.reduce_sum(inputs))
        return inputs


@KINDS
def test_regularisers_and_add_loss_count_once(name):
    def loss(*stack):
        return fitted(name, *stack, learning_rate=0).history.history["loss"][0]

    plain = loss(layers.Dense(3, kernel_initializer="ones"))
    regularised = layers.Dense(3, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(100))
    assert loss(regularised, Costly()) - plain == pytest.approx(6 * 100 + 1000, rel=1e-3)


@pytest.mark.parametrize(("name", "eagerly"), [("A2C", False), ("DQN", True), catalog.swept("TD3", "TD3", True)])
def test_trainable_is_read_at_each_fit_and_the_optimisers_state_survives(name, eagerly, tmp_path):
    dense = layers.Dense(3, trainable=False)
    agent = fitted(name, dense, run_eagerly=eagerly)
    for trainable in (False, True, False):
        before, dense.trainable = dense.get_weights(), trainable
        fit_again(agent)
        assert same(before, dense.get_weights()) != trainable
    agent.save(tmp_path / "agent.keras")
    loaded = rl.load(tmp_path / "agent.keras")
    assert same(agent.optimizer.variables, loaded.optimizer.variables)
    assert not loaded.settings.encoder.trainable_weights


def test_a_wholly_frozen_agent_says_so_and_stays_as_it_is():
    agent = catalog.small("PPO", env_for("PPO"), run_eagerly=True)
    agent.trainable = False
    with pytest.warns(UserWarning, match="frozen"):
        fit_again(agent)
    before = agent.policy.actor.get_weights()
    fit_again(agent)
    assert same(before, agent.policy.actor.get_weights())


@pytest.mark.parametrize("name", ["PPO", "A2C", "TDL", "DQN", "SyncDQN", "SAC", "TD3"])
def test_batch_normalisation_learns_its_statistics(name):
    norm = layers.BatchNormalization(momentum=0.0)
    agent = fitted(name, norm, normalize_observations=False)
    np.testing.assert_allclose(norm.moving_mean, 5, atol=0.6)
    if name == "PPO":
        agent = fitted(name, layers.BatchNormalization(), steps=64, batch_size=32)
        assert agent.history.history["kl"] == [pytest.approx(0, abs=1e-7)], "the ratio starts at 1"


def test_a_target_network_lags_in_batch_statistics_too():
    agent = fitted("DQN", norm := layers.BatchNormalization(), normalize_observations=False, target_update_every=40)
    lagging = next(x for original, x in internals.learner_of(agent).target.pairs() if original is norm.moving_mean)
    assert not np.any(lagging) and np.all(norm.moving_mean)
    fit_again(agent, 8)
    np.testing.assert_array_equal(lagging, norm.moving_mean)


@pytest.mark.parametrize("name", ["DQN", "SAC"])
def test_dropout_is_on_in_a_replay_agents_loss_and_off_when_it_acts(name):
    plain, dropping = (fitted(name, layers.Dropout(rate), learning_rate=0) for rate in (0.0, 0.5))
    assert plain.history.history["loss"] != dropping.history.history["loss"]
    assert plain.estimates([4.2, 5.9])["value"] == dropping.estimates([4.2, 5.9])["value"]


def test_dropout_in_a_policy_gradient_is_named_once():
    with pytest.warns(UserWarning, match="Dropout layer 'drop' stays off"):
        agent = fitted("PPO", layers.Dropout(0.5, name="drop"), memory="lstm")
    fit_again(agent)


@KINDS
def test_an_embedding_gets_raw_ids_on_request_and_is_named_otherwise(name, tmp_path):
    space = Dict(sku=Box(0, 49, (1,), np.int32), stock=Box(0, 1, (1,)))

    def encoder():
        inputs = {"sku": keras.Input((1,), dtype="int32", name="sku"), "stock": keras.Input((1,), name="stock")}
        embedded = layers.Flatten()(layers.Embedding(50, 2, name="skus")(inputs["sku"]))
        return keras.Model(inputs, layers.Concatenate()([embedded, inputs["stock"]]))

    with pytest.raises(ValueError, match=r"'skus' needs ids.*raw_inputs=\['sku'\]"):
        fitted(name, observations=space, encoder=encoder(), steps=2)
    agent = fitted(name, observations=space, encoder=encoder(), raw_inputs=["sku"])
    features = agent.policy.trunk.encode({"sku": np.int32([[37]]), "stock": np.float32([[0.5]])})
    np.testing.assert_array_equal(features[0, :2], agent.settings.encoder.get_layer("skus").embeddings[37])


class Positions(keras.Layer):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(3, 1, name="places")

    def call(self, inputs):
        return inputs + self.table(tf.range(3))[:, 0]


def test_an_embedding_inside_a_layer_may_have_ids_of_its_own_so_it_is_only_warned_of():
    with pytest.warns(UserWarning, match="'places' needs ids.*raw_inputs=True"):
        fitted("A2C", Positions(), observations=Discrete(3))


def test_an_embedding_is_warned_of_when_only_another_leaf_is_raw():
    inputs = {"sku": keras.Input((1,), name="sku"), "stock": keras.Input((1,), name="stock")}
    embedded = layers.Flatten()(layers.Embedding(50, 2, name="skus")(keras.ops.abs(inputs["sku"])))
    encoder = keras.Model(inputs, layers.Concatenate()([embedded, inputs["stock"]]))
    space = Dict(sku=Box(0, 49, (1,), np.int32), stock=Box(0, 1, (1,)))
    with pytest.warns(UserWarning, match=r"'skus' needs ids.*raw_inputs=\['sku'\]"):
        fitted("A2C", observations=space, encoder=encoder, raw_inputs=["stock"])


def test_a_vocabulary_is_saved(tmp_path):
    lookup = layers.IntegerLookup()
    lookup.adapt([7, 7, 3])
    stack = [keras.Input((), dtype="int64"), lookup, layers.Embedding(3, 2)]
    agent = fitted("A2C", *stack, observations=Discrete(9), raw_inputs=True)
    agent.save(tmp_path / "agent.keras")
    values = [x.estimates([3, 7, 0])["value"] for x in (agent, rl.load(tmp_path / "agent.keras"), copy.deepcopy(agent))]
    assert len(set(values[0])) == 3 and same(values[:2], values[1:])
    served = tf.saved_model.load(agent.export(tmp_path / "export"))
    np.testing.assert_allclose(
        served.signatures["serving_default"](observation=np.int64([3, 7, 0]))["value"], values[0], 1e-5
    )


@pytest.mark.parametrize("method", ["compute_loss", "train_step"])
def test_an_override_that_is_never_called_points_to_the_learner(method):
    kind = type("Mine", (rl.A2C,), {method: lambda *_: 0})
    with pytest.raises(TypeError, match=f"Mine.{method} is never called.*Mine.learner"):
        kind(run_eagerly=True, rollout_steps=2).fit(env_for("A2C")(), 2, verbose=0)


@KINDS
def test_loss_scaling_changes_nothing(name):
    plain = fitted(name, optimizer=keras.optimizers.SGD(0.1))
    scaled = fitted(name, optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)))
    for ours, theirs in zip(plain.get_weights(), scaled.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_weights_end_as_their_moving_averages():
    seen = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(agent.policy.actor.get_weights())
    )
    agent = catalog.small("PPO", env_for("PPO"), optimizer=keras.optimizers.Adam(0.1, use_ema=True), run_eagerly=True)
    fit_again(agent, callbacks=[watch])
    assert not same(seen[0], agent.policy.actor.get_weights())
    assert same(agent.trainable_weights, agent.optimizer._model_variables_moving_average)


@pytest.mark.parametrize(("flags", "warns"), [("avx2 fma", True), ("avx2 avx512_bf16", False)])
def test_bfloat16_is_warned_of_where_the_processor_lacks_it(flags, warns, monkeypatch, tmp_path):
    (tmp_path / "cpuinfo").write_text(f"flags\t: {flags}\n")
    monkeypatch.setattr(devices, "_PROCESSOR", tmp_path / "cpuinfo")
    monkeypatch.setattr(devices, "has_accelerator", lambda: False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted("PPO", encoder=layers.Dense(3, dtype="mixed_bfloat16"))
    assert any("no bfloat16 instructions" in str(x.message) for x in caught) == warns


@pytest.mark.parametrize(
    ("name", "policy"), [("PPO", "mixed_bfloat16"), ("DQN", "mixed_float16"), ("SAC", "mixed_bfloat16")]
)
def test_mixed_precision_trains_and_is_kept_by_a_saved_agent(name, policy, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "emulates_bfloat16", lambda: False)
    keras.config.set_dtype_policy(policy)
    try:
        agent = (
            fitted(name, memory="lstm", sequence_steps=4)
            if name != "PPO"
            else fitted(name, intrinsic=rl.RND(warmup_steps=0))
        )
    finally:
        keras.config.set_dtype_policy("float32")
    assert np.isfinite(agent.history.history["loss"]).all()
    agent.save(tmp_path / "agent.keras")
    loaded = rl.load(tmp_path / "agent.keras")
    assert policy in {layer.dtype_policy.name for layer in loaded.policy._flatten_layers()}
    assert loaded.estimates([5.0, 5.0])["value"] == agent.estimates([5.0, 5.0])["value"]


class Scaled(keras.Layer):
    def build(self, shape):
        self.scale = self.add_weight((shape[-1],), "ones")

    def call(self, inputs):
        return inputs * self.scale


@pytest.mark.parametrize(
    "make", [Scaled, lambda: keras.Sequential([layers.Dense(3), layers.Lambda(tf.tanh), Scaled()])]
)
def test_a_second_agent_gets_a_copy_of_an_encoder_with_its_weights(make):
    encoder = make()
    first = fitted("PPO", encoder=encoder)
    before = first.get_weights()
    second = fitted("DQN", encoder=encoder, steps=2)
    assert same(second.settings.encoder.get_weights(), encoder.get_weights())
    fit_again(second)
    assert same(before, first.get_weights()) and not same(second.settings.encoder.get_weights(), encoder.get_weights())
    encoder.trainable, before = False, second.settings.encoder.get_weights()
    fit_again(second)
    assert same(before, second.settings.encoder.get_weights())


def test_a_pretrained_encoder_is_saved_with_an_agent_that_was_never_fitted(tmp_path):
    agent = rl.PPO(encoder=keras.Sequential([keras.Input((2,)), layers.Dense(3)]))
    with warnings.catch_warnings(action="ignore"):
        agent.save(tmp_path / "agent.keras")
    assert same(rl.load(tmp_path / "agent.keras").settings.encoder.get_weights(), agent.settings.encoder.get_weights())


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_any_keras_cell_is_a_memory(name, tmp_path):
    cell = layers.StackedRNNCells([layers.SimpleRNNCell(3), layers.LSTMCell(2)])
    agent = fitted(name, memory=cell, **({"sequence_steps": 4} if name == "DQN" else {}))
    before = cell.get_weights()
    fit_again(agent)
    assert agent.policy.state_size == 3 + 2 * 2 and not any(map(np.array_equal, before, cell.get_weights()))
    agent.save(tmp_path / "agent.keras")
    assert same(rl.load(tmp_path / "agent.keras").get_weights(), agent.get_weights())
    with pytest.raises(TypeError, match="takes a cell"):
        rl.PPO(memory=layers.LSTM(3))


def test_a_deep_copy_is_whole_and_apart():
    agent = fitted("DQN", encoder=Scaled(), prioritized=True)
    twin = copy.deepcopy(agent)
    ours, theirs = map(internals.replay_arrays, (agent, twin))
    assert ours and same([*ours, *agent.get_weights()], [*theirs, *twin.get_weights()])
    fit_again(twin, 8)
    assert (agent.env_steps, twin.env_steps) == (32, 40) and twin.optimizer.iterations > agent.optimizer.iterations

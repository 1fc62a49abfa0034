"""BC, IQL, CQL and TD3 on logs whose best actions are known."""

import json
import unicodedata
from pathlib import Path

import catalog
import internals
import numpy as np
import pandas as pd
import probes
import pytest
import tensorflow as tf
from tables import BEST_OFFER, CHAIN_ROLES, OFFER_ROLES, investments, offers

import tfagents_lite as rl
from tfagents_lite.losses.policy import advantage_weights, expectile_loss

REGIONS = pd.DataFrame({"Region": ["south", "north"], "spend": 20.0, "unused": 1}, index=[7, 3])


def fit(name, log, updates=600, **arguments):
    agent = getattr(rl, name)(seed=0, hidden_units=(16,), batch_size=64, learning_rate=0.01, **arguments)
    agent.fit(log, updates, epochs=2, verbose=0)
    return agent


@pytest.fixture(scope="module")
def agent():
    return fit("IQL", rl.Log.from_frame(offers(), **OFFER_ROLES))


def test_it_answers_in_the_logs_columns_labels_and_units(agent):
    assert agent.predict({"region": "north", "spend": 21}) == {"offer": "café"}
    assert agent.predict(REGIONS.iloc[0]) == agent.actor()(REGIONS.iloc[0]) == {"offer": "gift"}
    pd.testing.assert_frame_equal(
        agent.predict(REGIONS), pd.DataFrame({"offer": ["gift", "café"]}, index=[7, 3]), check_dtype=False
    )
    assert 5200 < agent.estimates(REGIONS)["value"].mean() < 6000
    for row, message in [({"region": "west", "spend": 1}, "west"), ({"region": "north"}, "spend")]:
        with pytest.raises(ValueError, match=message):
            agent.predict(row)


def test_it_loads_and_goes_on_with_a_log_that_numbers_its_labels_otherwise(agent, tmp_path):
    agent.save(tmp_path / "agent.keras")
    loaded = rl.load(tmp_path / "agent.keras")
    other = rl.Log.from_frame(offers(seed=1), categorical={"offer": ["none", "gift", "café"]}, **OFFER_ROLES)
    loaded.fit(other, 200, epochs=1, verbose=0)
    assert loaded.predict(REGIONS)["offer"].tolist() == ["gift", "café"] and loaded.env_steps == 800


def test_its_export_takes_and_gives_labels(agent, tmp_path):
    path = agent.export(tmp_path / "offers")
    serve = tf.saved_model.load(path).signatures["serving_default"]
    served = serve(region=tf.constant(list(BEST_OFFER)), spend=tf.constant([20.0, 20.0]))
    assert [x.decode() for x in served["offer"].numpy()] == list(BEST_OFFER.values())
    with pytest.raises(tf.errors.InvalidArgumentError, match="not in the log"):
        serve(region=tf.constant(["west"]), spend=tf.constant([20.0]))
    assert any("north" in json.dumps(json.loads(x.read_text())) for x in Path(path).rglob("*.json"))


def test_the_server_and_its_client_speak_labels(agent, tmp_path):
    agent.export(tmp_path / "offers")
    with rl.serving.Server(tmp_path / "offers", port=0, grpc_port=0) as server:
        for address in (server.url, server.grpc_url):
            client = rl.serving.Client(address, "offers")
            assert client({"region": "north", "spend": 20.0}) == {"offer": unicodedata.normalize("NFC", "café")}


@pytest.mark.parametrize("name", ["CQL", catalog.swept("IQL")])
def test_it_pays_now_for_a_later_reward_which_it_does_not_without_discounting(name):
    log = rl.Log.from_frame(investments(), **CHAIN_ROLES)
    for gamma, best in [(0.9, 1), (0.0, 0)]:
        assert fit(name, log, gamma=gamma).predict({"invested": [0, 1]})["invest"].tolist() == [best] * 2


@pytest.mark.parametrize("name", ["IQL", *map(catalog.swept, ["TD3", "BC", "CQL"])])
def test_whole_numbers_move_toward_the_better_side_unless_cloned(name):
    orders = np.random.default_rng(0).normal(100, 5, 2000).round()
    frame = pd.DataFrame({"stock": np.arange(2000) % 7 + 0.5, "order": orders, "profit": -1e6 * abs(orders - 108)})
    agent = fit(name, rl.Log.from_frame(frame, state="stock", action="order", reward="profit"))
    order = agent.predict({"stock": 3})["order"]
    assert isinstance(order, int) and (abs(order - 100) <= 1 if name == "BC" else 102 <= order <= 112)


def test_cloning_needs_no_rewards_and_goes_on_in_an_env():
    log = rl.Log.record(lambda x: int(x[2] + 0.5 * x[3] > 0), "CartPole-v1", 2, seed=0)
    with pytest.raises(ValueError, match="BC starts from a log"):
        rl.BC().fit("CartPole-v1")
    agent = fit("BC", rl.Log.from_arrays(log.observations, log.actions, observation_space=log.observation_space))
    assert agent.evaluate("CartPole-v1", 3, seed=9).mean > 400
    with pytest.raises(ValueError, match="IQL needs rewards"):
        rl.IQL().fit(rl.Log.from_arrays(log.observations, log.actions))


def test_the_log_fills_the_replay_for_an_env():
    log = rl.Log.record(lambda _: 1, probes.Counter, 10, seed=0)
    agent = fit("IQL", log, 2, run_eagerly=True)
    agent.fit(probes.Counter, 8, num_envs=1, verbose=0)
    assert int(internals.replay_of(agent).written) == 30 + 8


@pytest.mark.parametrize("name", [x for x in catalog.AGENTS if getattr(rl, x).supports.learns_from == "env"])
def test_an_unsafe_agent_refuses_a_log_and_names_a_safe_one(name):
    with pytest.raises(ValueError, match=r"unsafe on a log.*IQL"):
        catalog.small(name, probes.Counter).fit(rl.Log.from_frame(offers(20), **OFFER_ROLES))


def test_episodes_that_seem_to_end_are_refused():
    frame = investments(20).assign(cash=lambda rows: 1.0 * (rows.year == 5))
    with pytest.raises(ValueError, match=r"last rows.*terminated=True"):
        fit("IQL", rl.Log.from_frame(frame, **CHAIN_ROLES), 1, run_eagerly=True)


@pytest.mark.parametrize(("years", "gamma", "expected"), [(9, 0.99, (1, 1)), (400, 1, (0.3, 10)), (400, 0, (3, 1))])
def test_choices_are_weighted_more_gently_the_further_the_horizon(years, gamma, expected):
    agent = rl.IQL(gamma=gamma, run_eagerly=True, hidden_units=(4,))
    agent.fit(rl.Log.from_frame(investments(3, years), **CHAIN_ROLES), 1, verbose=0)
    assert (agent.settings.advantage_weight, agent.settings.n_step) == expected


def test_the_losses_by_hand():
    np.testing.assert_allclose(expectile_loss(tf.constant([-2.0, 1.0]), 0.7), [1.2, 0.7], 1e-6)
    weights = advantage_weights(tf.constant([-5e6, 5e6]), 3.0, 2.0).numpy()
    np.testing.assert_allclose(weights[1] / weights[0], np.exp(2 + 3), 1e-4)

"""Agents that learn from a log with a catalogue, and labels that they never saw."""

import json
import urllib.error
import urllib.request
import warnings

import numpy as np
import pandas as pd
import pytest

import tfagents_lite as rl
from tfagents_lite.acting import inference
from tfagents_lite.core.distributions import ILLEGAL
from tfagents_lite.serving import compatibility
from tfagents_lite.serving.servable import Servable

ROLES = {"state": ["region", "hour"], "action": "sku", "reward": "click", "propensity": "p", "offered": "shown"}
ITEMS = pd.DataFrame({"sku": list("abcdef"), "kind": ["hat", "cap"] * 3, "price": [3, 8, 4, 6, 9, 5]})
TODAY = pd.DataFrame({"sku": ["new cap", "new hat"], "kind": ["cap", "hat"], "price": [5.5, 5.5], "title": "x"})
NORTH, SOUTH = {"region": "north", "hour": 9}, {"region": "south", "hour": 9}


def clicks(items=ITEMS, count=400, regions=("north", "south")):
    """The north clicks on hats, and the south on caps."""
    random = np.random.default_rng(0)
    chosen, region = items.iloc[random.integers(len(items), size=count)], random.choice(regions, count)
    click = (region == "north") == (chosen["kind"] == "hat").to_numpy()
    rows = {"region": region, "hour": random.integers(24, size=count), "sku": chosen["sku"].to_numpy(), "click": click}
    frame = pd.DataFrame(rows | {"p": 1 / len(items), "shown": "|".join(items["sku"])})
    return rl.Log.from_frame(frame, **ROLES, catalogue=items)


@pytest.fixture(scope="module")
def agent():
    agent = rl.CQL(seed=0, item_units=(16,), hidden_units=(16,), batch_size=64, learning_rate=0.01)
    with pytest.warns(UserWarning, match="rl.Bandit"):
        agent.fit(clicks(), 200, epochs=1, verbose=0)
    return agent


@pytest.fixture
def lenient(agent):
    agent.set_fallbacks({"region": "south", "kind": "hat"})
    yield agent
    agent.set_fallbacks({})


def test_it_chooses_new_items_by_their_features(agent):
    assert agent.predict(NORTH)["sku"] in "ace"
    assert agent.predict(NORTH, catalogue=TODAY) == {"sku": "new hat"}
    assert agent.actor()(SOUTH, catalogue=TODAY.to_dict("records")) == {"sku": "new cap"}
    frame = pd.DataFrame([NORTH, SOUTH], index=[4, 2])
    assert agent.predict(frame, catalogue=TODAY.set_index("sku"))["sku"].to_dict() == {4: "new hat", 2: "new cap"}
    assert agent.predict(frame[:0]).shape == (0, 1)
    assert agent.predict(NORTH, catalogue=TODAY.assign(sku=[7, 8])) == {"sku": 8}


def test_it_keeps_to_what_a_row_offers(agent):
    rows = [NORTH | {"shown": ["b"]}, NORTH | {"shown": "d|e|f"}, SOUTH | {"shown": {"a", "d"}}]
    assert agent.predict(rows) == [{"sku": "b"}, {"sku": "e"}, {"sku": "d"}]
    assert agent.predict(pd.DataFrame(rows).iloc[1]) == {"sku": "e"}
    with pytest.raises(ValueError, match="'shown' of row 0, nothing is on offer"):
        agent.predict([NORTH, *rows])
    with pytest.raises(ValueError, match="'b' is not in the catalogue"):
        agent.predict(rows[0], catalogue=TODAY)


def test_pieces_give_what_one_batch_does(agent, monkeypatch):
    frame = pd.DataFrame([NORTH, SOUTH] * 3).assign(shown=["a", "a b", "f e d", "b c", "c d", "e"])
    actions, estimates, sizes, read = agent.predict(frame), agent.estimates(frame), [], inference.Inference.read
    monkeypatch.setattr(inference, "_MOST_SCORES", 6)
    monkeypatch.setattr(
        inference.Inference, "read", lambda x, y, *z, **k: sizes.append(len(y["hour"])) or read(x, y, *z, **k)
    )
    assert agent.predict(frame).equals(actions)
    assert sizes == [2, 2, 2]
    assert estimates["q_values"][5, 1] < ILLEGAL / 2
    for name, values in agent.estimates(frame).items():
        np.testing.assert_allclose(values, estimates[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("catalogue", "message"),
    [
        (TODAY.drop(columns="price"), "no column 'price'"),
        (TODAY.assign(price=[1, None]), "item 'new hat': price"),
        (TODAY.assign(sku="x"), "'x' comes more than once"),
        (TODAY[:0], "this one has 0"),
        (TODAY.assign(kind=["cap", "fez"]), r"item 'new hat': 'fez' is not.*set_fallbacks\(\{'kind': 'cap'\}\)"),
    ],
)
def test_a_bad_catalogue_is_refused(agent, catalogue, message):
    with pytest.raises(ValueError, match=message):
        agent.predict(NORTH, catalogue=catalogue)


def test_the_replay_holds_one_catalogue_for_all_rows(agent):
    data_set = agent._last_source._data_set
    assert set(data_set.buffer.ring.read(np.arange(400)).observation["sku"].numpy().flat) == {b"0"}
    assert set(data_set.draw(4).trajectory.observation["sku"].numpy().flat) == {agent.columns.catalogue.items.data}


def test_a_fallback_is_the_named_label(lenient):
    unknown = lenient.estimates({"region": "west", "hour": 9}, catalogue=TODAY.assign(kind=["cap", "fez"]))
    np.testing.assert_array_equal(unknown["q_values"], lenient.estimates(SOUTH, catalogue=TODAY)["q_values"])
    for blank in (None, np.nan, ""):
        with pytest.raises(ValueError, match="not among"):
            lenient.predict({"region": blank, "hour": 9})
    for fallbacks, message in [
        ({"region": "west"}, "a label that the agent knows"),
        ({"hour": 9}, "columns of labels"),
    ]:
        with pytest.raises(ValueError, match=message):
            lenient.set_fallbacks(fallbacks)
    assert lenient.fallbacks == {"region": "south", "kind": "hat"}


def test_a_saved_agent_has_its_catalogue_and_fallbacks_and_a_later_log_brings_a_newer_one(lenient, tmp_path):
    lenient.save(tmp_path / "agent.keras")
    loaded, later = (
        rl.load(tmp_path / "agent.keras", run_eagerly=True),
        clicks(TODAY[["sku", "kind", "price"]], 20, ["north", "west"]),
    )
    assert loaded.predict({"region": "west", "hour": 9}) == lenient.predict(SOUTH)
    loaded.set_fallbacks({})
    with pytest.raises(ValueError, match=r"'west' is not among.*set_fallbacks"):
        loaded.fit(later, 1, verbose=0)
    assert loaded.predict(SOUTH)["sku"] in "bdf"
    loaded.set_fallbacks({"region": "south"})
    loaded.fit(later, 1, verbose=0)
    assert loaded.predict({"region": "west", "hour": 9}) == {"sku": "new cap"}
    assert loaded.has_learnt_from(later)


def test_what_cannot_take_a_catalogue_says_so(agent):
    for other, message in [(rl.TD3(), "TD3 cannot take a catalogue"), (rl.IQL(candidates="items"), "leave out candid")]:
        with pytest.raises(ValueError, match=message):
            other.fit(clicks())
    with pytest.raises(ValueError, match="no catalogue"):
        rl.GAIL(demonstrations=clicks())
    with pytest.raises(ValueError, match="chooses from a catalogue"):
        agent.evaluate("CartPole-v1")


@pytest.fixture(scope="module")
def server(agent, tmp_path_factory):
    """Version 1 has no fallbacks, and version 2 has."""
    folder = tmp_path_factory.mktemp("export") / "shop"
    agent.export(folder)
    agent.set_fallbacks({"region": "south", "kind": "hat"})
    agent.export(folder)
    agent.set_fallbacks({})
    with rl.serving.Server(folder, port=0, grpc_port=0, versions=2) as server:
        server.folder = folder
        yield server


def post(server, version, **changes):
    items = {"catalogue_sku": ["x", "y", ""], "catalogue_kind": ["cap", "hat", ""], "catalogue_price": [5.5, 5.5, 0]}
    body = json.dumps({"instances": [NORTH | items | {"length_catalogue": 2} | changes]}).encode()
    try:
        with urllib.request.urlopen(f"{server.url}/v1/models/shop/versions/{version}:predict", body) as reply:
            return json.load(reply)["predictions"][0]
    except urllib.error.HTTPError as error:
        with error:
            return json.load(error)


def test_plain_json_gets_an_id_or_a_refusal(agent, server):
    answer = post(server, 1)
    assert answer["sku"] == "y"
    np.testing.assert_allclose(answer["q_values"][:2], agent.estimates(NORTH, catalogue=TODAY)["q_values"], atol=1e-4)
    for changes, message in [
        ({"region": "west"}, "region holds a label that is not in the log. To serve such labels"),
        ({"catalogue_kind": ["fez", "hat", ""]}, "catalogue_kind holds a label"),
        ({"catalogue_sku": ["x", "x", ""]}, "an id twice"),
        ({"catalogue_price": [1, 2]}, "as wide as catalogue_sku"),
        ({"catalogue_price": [1, 1e99, 0]}, "catalogue_price holds a value that is not finite"),
        ({"length_catalogue": 0}, "length_catalogue must be from 1"),
    ]:
        assert message in post(server, 1, **changes)["error"]


def test_an_export_has_and_states_its_fallbacks(agent, server):
    assert post(server, 2, region="west", catalogue_kind=["cap", "fez", ""]) == post(server, 2, region="south")
    assert post(server, 2, region="north\N{NO-BREAK SPACE}") == post(server, 2)
    assert "empty label" in post(server, 2, region=" ")["error"]
    inputs = json.loads((server.folder / "2/assets.extra/policy.json").read_text())["inputs"]
    assert (inputs["region"]["fallback"], inputs["catalogue_kind"]["fallback"]) == ("south", "hat")
    with pytest.raises(ValueError, match="'region' no longer has a fallback"):
        compatibility.check(server.folder / "1", {2: server.folder / "2"}, refuse=True)


@pytest.mark.parametrize("url", ["url", "grpc_url"])
def test_a_client_answers_as_predict_does(agent, server, url):
    frame = pd.DataFrame([NORTH, SOUTH]).assign(shown=["b", "a c d"])
    with rl.serving.Client(getattr(server, url), "shop", version=1) as client:
        assert client(SOUTH) == agent.predict(SOUTH)
        assert client(NORTH, catalogue=TODAY.assign(sku=[7, 8])) == {"sku": 8}
        assert client(frame)["sku"].tolist() == ["b", "d"]
        with pytest.raises(ValueError, match="set_fallbacks"):
            client(NORTH | {"region": "west"})


@pytest.mark.parametrize("region", ["south", "west"])
def test_a_client_follows_a_new_versions_columns(server, region):
    with rl.serving.Client(server.url, "shop") as client:
        client._take_signature(*client._transport.specs(1))  # As if it had started before version 2.
        assert client({"region": region, "hour": 9}, catalogue=TODAY) == {"sku": "new cap"}
        assert client._requests.catalogue.columns.fallbacks


def test_a_floor_is_for_the_items_of_each_request(agent, tmp_path, recwarn):
    sample = Servable(agent.export(tmp_path, min_probability=0.15)).method("sample")
    assert not [x for x in recwarn if "min_probability" in str(x.message)]
    items = {f"catalogue_{name}": np.tile(TODAY[name].to_numpy(), (2000, 1)) for name in ("sku", "kind", "price")}
    given = items | {name: np.repeat(x, 2000) for name, x in (NORTH | {"length_catalogue": 2}).items()}
    outputs = sample({name: given[name].astype(spec.dtype) for name, spec in sample.inputs.items()})
    for sku in (b"new hat", b"new cap"):
        taken = outputs["sku"] == sku
        assert outputs["propensity"][taken].min() >= 0.15
        np.testing.assert_allclose(outputs["propensity"][taken], taken.mean(), atol=0.06)


def test_an_estimate_follows_the_fallbacks(lenient):
    def estimate(regions):
        with warnings.catch_warnings(action="ignore"):  # So few rows cannot tell much.
            return rl.estimate_value(lenient, clicks(count=60, regions=regions), method="ips").mean

    assert estimate(["north", "west"]) == estimate(["north", "south"]) > 0


def test_a_live_loop_follows_the_fallbacks():
    agent = rl.Bandit(seed=0, hidden_units=(), run_eagerly=True)
    agent.fit(clicks(count=40), 1, verbose=0)
    agent.set_fallbacks({"region": "south"})
    with agent.online() as live:
        action, ticket = live.act({"region": "west", "hour": 9, "shown": ["d"]})
        live.observe(ticket, 1.0, terminated=True)
        assert action == {"sku": "d"}
        assert live.to_log().to_frame()[["region", "sku"]].to_numpy().tolist() == [["south", "d"]]

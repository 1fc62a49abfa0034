"""`Client.act` and `observe`, and the whole loop from a log with a catalogue back to a log."""

import subprocess
import sys
import time
from contextlib import contextmanager

import catalog
import internals
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from journals import cells

import tfagents_lite as rl
from tfagents_lite.serving import Client, Server, transports

ITEMS = pd.DataFrame({"sku": ["007", "7", "hat"], "kind": ["cap", "cap", "hat"], "price": [3.5, 8.25, 4.0]})
ROW = {"Home region": "north", "hour": 9.5}


def fitted(regions=("north", "south"), **roles):
    random = np.random.default_rng(0)
    rows = {"Home region": random.choice(regions, 60), "hour": 24 * random.random(60), "click": random.random(60) < 0.5}
    frame = pd.DataFrame(rows | {"sku": random.choice(ITEMS["sku"], 60), "shown": "007|7|hat"})
    agent = catalog.small("IQL", None, run_eagerly=True)
    log = rl.Log.from_frame(frame, state=["Home region", "hour"], action="sku", reward="click", **roles)
    agent.fit(log, 1, epochs=1, verbose=0)
    return agent


@contextmanager
def serving(agent, folder, **options):
    agent.export(folder / "model")
    with Server(folder / "model", port=0, grpc_port=0, **options) as server:
        yield server


def wait_for(server, version):
    while True:
        try:
            return Client(server.url, "model", version=version).close()
        except ValueError:
            time.sleep(0.05)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "decisions.db"


def test_it_follows_a_release_with_other_labels_over_any_transport(tmp_path, path, monkeypatch):
    first, second = fitted(categorical=["sku"]), fitted(("east", "north", "south"), categorical=["sku"])
    with serving(first, tmp_path) as server:
        clients = [Client(url, "model", journal=path) for url in (server.url, server.grpc_url)]
        with monkeypatch.context() as as_in_tensorflow_serving:
            as_in_tensorflow_serving.setattr(transports, "VERSION_HEADER", "none")
            clients.append(Client(server.url, "model", journal=path))
        greedy = Client(server.url, "model", journal=path, deterministic=True, version=1)
        assert greedy.act(ROW, ticket="greedy") == (first.predict(ROW), "greedy")
        answers = [client.act(ROW) for client in clients]
        with pytest.raises(ValueError, match="'east' is not among the log's labels"):
            clients[0].act(ROW | {"Home region": "east"})
        second.export(tmp_path / "model")
        wait_for(server, 2)
        answers += [clients[0].act(ROW | {"Home region": "east"}), clients[1].act(ROW)]
        monkeypatch.setattr(transports, "VERSION_HEADER", "none")
        answers.append(clients[2].act(ROW))
        assert [client.last_version for client in clients] == [2, 2, 2]
        script = (
            "import sys; sys.modules.update(tensorflow=None, pandas=None); import tfagents_lite as rl\n"
            f"client = rl.serving.Client(sys.argv[1], 'model', journal=sys.argv[2]); client.act({ROW}, ticket='last')\n"
            "rl.Journal(sys.argv[2]).observe('last', 7, terminated=True)"
        )
        subprocess.run([sys.executable, "-c", script, server.url, path], check=True)
        with pytest.raises(ValueError, match="act needs a journal"):
            Client(server.url, "model").act(ROW)
    assert clients[0].act(ROW, ticket=answers[1][1]) == answers[1] and clients[0].pending == 7
    with pytest.raises(ConnectionError):
        clients[0].act(ROW)
    for number, ticket in enumerate(["greedy", *(ticket for _, ticket in answers)]):
        clients[0].observe(ticket, number, terminated=True)
    assert cells(path, "SELECT group_concat(version, '') FROM decisions") == [("11112222",)]
    frame = rl.Log.from_journal(path).to_frame()
    assert frame["sku"][1:7].tolist() == [action["sku"] for action, _ in answers] and frame["propensity"][0] == 1
    assert frame["Home region"].tolist() == ["north"] * 4 + ["east"] + ["north"] * 3
    for number, row in list(frame.iterrows())[1:]:
        chances = (agent := first if number < 4 else second).estimates(row)["probabilities"]
        assert row["propensity"] == pytest.approx(chances[agent.labels["sku"].index(row["sku"])], rel=1e-4)


def test_the_loop_closes_with_catalogues_that_change(tmp_path, path):
    agent = fitted(catalogue=ITEMS, offered="shown")
    agent.set_fallbacks({"kind": "hat"})
    today = pd.DataFrame({"sku": ["new", "007"], "kind": ["scarf", "cap"], "price": [1.0, 2.0]})
    requests = [(ROW, None), (ROW | {"shown": ["hat", "7"]}, ITEMS), (ROW, today), (ROW | {"shown": ["new"]}, today)]
    offered, chosen = [["007", "7", "hat"], ["hat", "7"], ["new", "007"], ["new"]], []

    def play(loop):
        for number, (row, items) in enumerate(requests):
            action, ticket = loop.act(row, catalogue=items, ticket=len(chosen))
            assert loop.act(row, catalogue=items, ticket=ticket)[0] == action
            with pytest.raises(ValueError, match="already given"):
                loop.act(ROW, catalogue=today.assign(price=5.0), ticket=ticket)
            loop.observe(ticket, number, row, terminated=True)
            chosen.append(action["sku"])

    with serving(agent, tmp_path) as server, Client(server.url, "model", journal=path) as client:
        play(client)
    with agent.online(journal=path) as journaled:
        play(journaled)
    with agent.online() as plain:
        play(plain)
    assert agent.env_steps == 1 + 12 and cells(path, "SELECT count(*) FROM catalogues") == [(2,)]
    log = rl.Log.from_journal(path)
    for read, skus in ((log, chosen[:8]), (journaled.to_log(), chosen[:8]), (plain.to_log(), chosen[8:])):
        frame = read.to_frame()
        assert frame["sku"].tolist() == skus and frame["shown"].tolist() == offered * (len(skus) // 4)
        assert read.observations["sku"][2]["price"].tolist() == [1, 2] and frame["propensity"][3] == pytest.approx(1)
    assert log.labels["kind"] == ["cap", "hat", "scarf"] and log.observations["sku"][2]["kind"].tolist() == [2, 0]
    for learner in (agent, catalog.small("IQL", None, run_eagerly=True)):
        learner.fit(log, 1, epochs=1, verbose=0)
        assert learner.predict(ROW | {"shown": ["new"]}) == {"sku": "new"}
    assert rl.Journal(path).prune(0) == 8 and cells(path, "SELECT count(*) FROM catalogues") == [(0,)]


def test_an_episodes_memory_outlives_its_client_but_not_its_version(tmp_path, path):
    space, action_space = Dict(jobs=Sequence(Box(0, 9, (1,)), stack=True)), Dict(which=Discrete(3), speed=Box(0, 1))
    agent = catalog.small("PPO", None, run_eagerly=True, memory="gru", memory_units=2, action_mask=True)
    agent.online(space, action_space).close()
    steps, mask, actor = [{"jobs": np.full((n, 1), n, np.float32)} for n in (1, 3, 2)], [0, 1, 1], agent.actor()
    with serving(agent, tmp_path) as server:
        for seen in steps:
            with Client(server.url, "model", journal=path, deterministic=True) as client:
                action, expected = client.act(seen, "visit", mask)[0], actor(seen, action_mask=mask)
            assert action["which"] == expected["which"] and action["speed"] == pytest.approx(expected["speed"])
        states = [np.frombuffer(x, np.float32) for (x,) in cells(path, "SELECT internals FROM decisions")]
        np.testing.assert_allclose(states[-1], internals.memory_of(actor), atol=1e-6)
        with pytest.raises(ValueError, match="act needs episode"):
            client.act(steps[0], None, mask)
        cells(path, "UPDATE decisions SET version = 9")
        with pytest.raises(ValueError, match="a version that has left the server"):
            client.act(steps[0], "visit", mask)

"""Publishing into a live folder: compatibility, rollback, numbers and awkward paths."""

import functools
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import tfagents_lite as rl
from tfagents_lite.cli import main
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.serving import Client, Server, compatibility, rollback
from tfagents_lite.serving.versions import versions_in

PLACE = Box(-1, 1, (2,))
KINDS = {
    "usual": (Dict(cell=Discrete(3), place=PLACE), Discrete(3), {}),
    "roomier": (Dict(cell=Discrete(4), place=Box(0, 1, (2,))), Discrete(3), {}),
    "shifted": (Dict(cell=Discrete(3), place=PLACE), Discrete(3, start=1), {}),
    "other": (Dict(place=Box(-1, 1, (5,), np.float64)), Discrete(3), {"action_mask": True}),
}


@functools.cache
def agent_of(kind):
    observations, actions, arguments = KINDS[kind]
    agent = rl.PPO(seed=list(KINDS).index(kind), hidden_units=(), **arguments)
    agent.build_from_config(EnvSpaces(observations, actions).to_json())
    return agent


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return {kind: Path(agent_of(kind).export(tmp_path_factory.mktemp(kind))) for kind in KINDS}


@pytest.fixture
def folder_of(exports, tmp_path):
    def make(*kinds):
        for number, kind in enumerate(kinds, 1):
            shutil.copytree(exports[kind], tmp_path / "export" / str(number))
        return tmp_path / "export"

    return make


def numbers(base):
    return sorted(int(name) for name in os.listdir(base) if name != ".versions")


def weights(version):
    return Path(version, "variables/variables.data-00000-of-00001").read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("usual", "other", "'observation_cell' is gone"),
        ("usual", "other", r"was float32 of shape \[batch, 2\] and is now float64 of shape \[batch, 5\]"),
        ("usual", "other", "'action_mask' is new"),
        ("usual", "shifted", r"'action' was in Discrete\(3\) and is now in Discrete\(3, start=1\)"),
        ("roomier", "usual", r"'observation_cell' was in Discrete\(4\)"),
    ],
)
def test_what_breaks_a_client_is_named(exports, folder_of, old, new, change):
    base = folder_of("other", old)
    (base / "3").mkdir()  # A server passes over it, so version 2 is live.
    with pytest.raises(ValueError, match=f"version 2 .*{change}"):
        compatibility.check(exports[new], versions_in(base), refuse=True)


def test_a_lost_input_label_and_a_new_output_label_break_clients(tmp_path):
    def export(regions, plans):
        table = pd.DataFrame({"region": regions * 8, "plan": plans * 8})
        agent = rl.BC(seed=0, hidden_units=(), run_eagerly=True)
        agent.fit(rl.Log.from_frame(table, state=["region"], action="plan"), 1, epochs=1, verbose=0)
        agent.export(tmp_path)

    export(["north", "south"], ["large", "small"])
    with pytest.raises(ValueError, match=r": the input 'region' no longer takes 'south'; .*'plan' can now be 'tiny'\."):
        export(["north", "west"], ["large", "tiny"])


def test_a_breaking_export_is_refused_unless_asked_for_and_a_harmless_change_is_taken(folder_of):
    base = folder_of("usual")
    with warnings.catch_warnings(action="error"):
        assert agent_of("roomier").export(base) == str(base / "2")
    with pytest.raises(ValueError, match="Nothing was published"):
        agent_of("other").export(base)
    assert numbers(base) == [1, 2]
    with pytest.warns(UserWarning, match="breaks the clients of version 2"):
        assert agent_of("other").export(base, compatible=False) == str(base / "3")
    with pytest.raises(ValueError, match="would break the clients of version 3"):
        rollback(base)
    assert numbers(base) == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:The new version breaks")
def test_each_rollback_goes_further_back_under_a_number_that_is_never_used_again(exports, folder_of, capsys):
    base = folder_of("usual", "roomier", "shifted")
    assert rollback(base, compatible=False) == str(base / "4")
    assert rollback(base.parent, compatible=False) == str(base / "5")
    with pytest.raises(ValueError, match="is a rollback to 1, and there is none before"):
        rollback(base)
    assert main(["rollback", str(base), "--to", "3", "--no-compatible"]) == 0
    assert capsys.readouterr().out == f"{base / '6'}\n"
    assert [weights(base / name) for name in "456"] == [weights(base / name) for name in "213"]
    assert len({weights(base / name) for name in "123"}) == 3
    for name in "123456":
        shutil.rmtree(base / name)
    assert agent_of("usual").export(base) == str(base / "7")


def test_a_rollback_that_cannot_help_publishes_nothing(folder_of, capsys):
    base = folder_of("usual", "other", "usual")
    (base / "1/variables/variables.index").write_text("spoiled")
    for words, wording in [
        (["--to", "1"], "does not load"),
        (["--to", "3"], "no version 3 before its newest"),
        (["--to", "9"], "Its versions are 1, 2, 3"),
        ([], "would break the clients of version 3"),
        (["--compatible"], "would break the clients of version 3"),
    ]:
        assert main(["rollback", str(base), *words]) == 1
        assert wording in capsys.readouterr().err
    assert numbers(base) == [1, 2, 3]


@pytest.mark.parametrize("name", ["proj [old]/lr[0.1]", "a*?\\ é%{0}\udcff/model"])
def test_a_path_is_never_read_as_a_pattern(exports, tmp_path, name):
    shutil.copytree(exports["other"], tmp_path / "proj o/lr0/1")  # What the first name would match.
    agent = agent_of("shifted")
    assert agent.export(tmp_path / name) == str(tmp_path / name / "1")
    agent.save(tmp_path / name / "agent.keras")
    observation = {"cell": 1, "place": [0.5, -0.5]}
    with Server(tmp_path / name, port=0, grpc_port=0) as server, Client(server.url, server.name) as client:
        assert client(observation) == rl.load(tmp_path / name / "agent.keras").predict(observation)

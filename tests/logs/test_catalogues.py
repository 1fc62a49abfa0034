"""Reading a log with a catalogue."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import tfagents_lite as rl
from tfagents_lite.core.columns import Columns
from tfagents_lite.logs.transitions import fingerprint

ROLES = {"state": "hour", "action": "sku", "reward": "click"}


def items(**changes):
    return pd.DataFrame({"sku": ["a", "b", "c"], "price": [5, 9, 7], "kind": ["hat", "cap", "hat"]} | changes)


def clicks(**changes):
    return pd.DataFrame({"hour": [8, 9, 11], "sku": ["c", "a", "b"], "click": [1, 0, 0]} | changes)


def read(frame=None, catalogue=None, **options):
    frame, catalogue = clicks() if frame is None else frame, items() if catalogue is None else catalogue
    return rl.Log.from_frame(frame, **ROLES | options, catalogue=catalogue)


def prices(log):
    return [offer["price"].tolist() for offer in log.observations["sku"]]


def test_every_row_has_the_one_catalogue_and_a_place_in_it():
    log = read()
    assert log.actions.tolist() == [2, 0, 1]
    assert prices(log) == [[5, 9, 7]] * 3
    assert log.labels == {"kind": ["cap", "hat"]}
    assert len({id(data) for data in log.batch("observations")["sku"].flat}) == 1
    assert log.to_frame().to_dict("list") == clicks().to_dict("list")
    assert log.encode({"hour": 3})["sku"]["kind"].tolist() == [1, 0, 1]
    assert log.decode(1) == {"sku": "b"}
    with pytest.raises(ValueError, match="action"):
        log.decode(3)
    assert Columns.from_json(json.loads(json.dumps(log.columns.to_json()))) == log.columns


def test_offered_narrows_each_row_and_follows_it_when_rows_are_dropped_and_sorted():
    offered = [["c", "a"], np.array(["a"]), ("a", "c", "b"), None]
    frame = pd.DataFrame({"hour": [8, 9, 11, 2], "sku": list("cabb"), "click": [1, None, 0, 1], "shown": offered})
    log = read(frame.assign(time=[5, 4, 3, 2]), offered="shown", missing="drop", order="time")
    assert prices(log) == [[5, 7, 9], [7, 5]]
    assert log.actions.tolist() == [2, 0]
    assert log.to_frame()[["sku", "shown"]].to_numpy().tolist() == [["b", ["a", "c", "b"]], ["c", ["c", "a"]]]
    assert log.decode(0, {"shown": ["b", "a"]}) == {"sku": "b"}
    with pytest.raises(ValueError, match=r"decode\(action, row\)"):
        log.decode(0)


@pytest.mark.parametrize(
    ("ids", "text"),
    [
        *((["a", "b", "c"], x) for x in ['["c", "a"]', "['c', 'a']", "['c'\n 'a']", "{c,a}", "c|a", "c; a", "c a"]),
        *(([7, 8, 9], x) for x in ["[9 7]", "[9. 7.]", "(9.0, 7.0)", "9,7", "[np.int64(9), np.int64(7)]", '["9","7"]']),
        (["red hat", "b", "it's, é"], json.dumps(["it's, é", "red hat"])),
        (["red hat", "b", "it's, é"], str(["it's, é", "red hat"])),
        (["red hat", "b", "blue cap"], "blue cap|red hat"),
        (["007", "7", "09"], "09 007"),
    ],
)
def test_a_csv_file_may_spell_a_list_in_the_usual_ways(tmp_path, ids, text):
    clicks(sku=[ids[2], ids[0], ids[0]], shown=text).to_csv(tmp_path / "log.csv")
    items(sku=ids).to_csv(tmp_path / "items.csv")
    log = rl.Log.from_csv(tmp_path / "log.csv", **ROLES, catalogue=tmp_path / "items.csv", offered="shown")
    assert log.to_frame()["shown"].tolist() == [[ids[2], ids[0]]] * 3
    assert log.actions.tolist() == [0, 1, 1]
    assert sorted(log.observations["sku"][0]) == ["kind", "price"]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_files_with_real_lists(tmp_path, suffix):
    def write(frame, name):
        path = tmp_path / f"{name}.{suffix}"
        frame.to_parquet(path) if suffix == "parquet" else frame.to_json(path, orient="records", lines=True)
        return path

    path = write(clicks(sku=["3", "1", "2"], shown=[["3"], ["2", "1"], ["2", "3"]]), "log")
    log = rl.Log.from_csv(path, **ROLES, catalogue=write(items(sku=["1", "2", "3"]), "items"), offered="shown")
    assert prices(log) == [[7], [9, 5], [9, 7]]
    assert log.to_frame()["sku"].tolist() == ["3", "1", "2"]


@pytest.mark.parametrize(
    ("ids", "logged"),
    [
        ([7, 8, 9], [9.0, 7.0, 8.0]),
        ([7, 8, 9], ["9", "7.0", "8"]),
        (["007", "08", "9"], [9, 7, 8]),
        ([7, "b", " c"], ["c", "7", "b"]),
        ([2**63 + 1, 2**63 + 2, 1], np.array([1, 2**63 + 1, 2**63 + 2], np.uint64)),
        ([4.99, 9.99, 5.0], np.float32([5, 4.99, 9.99])),
        (["NA", "None", "EU"], ["EU", "NA", "None"]),
    ],
)
def test_ids_match_as_labels_do_and_come_back_as_the_catalogue_spells_them(ids, logged):
    log = read(clicks(sku=logged), items(sku=ids).set_index("sku"))
    assert log.to_frame()["sku"].tolist() == [ids[2], ids[0], ids[1]]


def many(**features):
    return pd.DataFrame({"sku": ["a", "b", "c", *map(str, range(57))]} | features)


def test_features_are_typed_as_states_are_but_prices_are_amounts():
    catalogue = many(price=[199, 200, 999] * 20, new=[True, False] * 30, zone=["01", "02"] * 30, size=[1, 2, 3] * 20)
    assert read(catalogue=catalogue).labels == {"new": [False, True], "zone": ["01", "02"]}
    log = read(catalogue=catalogue, features=["size", "new"], categorical="size", amounts="new")
    assert log.labels == {"size": [1, 2, 3]}
    assert prices(read(catalogue=items(price=[5, None, 7]), missing={"price": 2}))[0] == [5, 2, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"catalogue": items(sku=["a", "b", "a"])}, "row 0, column 'sku': the id 'a' comes more than once"),
        ({"catalogue": items(sku=[7, "7.0", "c"])}, "more than once"),
        ({"catalogue": items(sku=["a", None, "c"])}, "row 1, column 'sku': the id is empty"),
        ({"catalogue": items(sku=[1.0, 2.0, 2.0**60])}, "lost its last digits"),
        ({"catalogue": items(price=[1, None, 2]), "missing": "drop"}, "row 1, column 'price': the cell is empty"),
        ({"catalogue": items()[["sku"]]}, "no column but 'sku'"),
        ({"catalogue": items().drop(columns="sku")}, "The catalogue: there is no column 'sku'"),
        ({"catalogue": items()[:0]}, "no rows"),
        ({"catalogue": many(title=[f"The book of {'x' * n}" for n in range(60)])}, "'title': it has 60 labels"),
        ({"catalogue": many(title=pd.Categorical([f"t{n}" for n in range(60)]))}, r"features=\[...\]"),
        ({"catalogue": pd.DataFrame({"sku": [*"abc", "Total"], "price": [1, 2, 4, 7]})}, "row of totals"),
        ({"frame": clicks(sku=["a", "z", "y"])}, "row 1, column 'sku': the id 'z' is not in the catalogue"),
        ({"frame": clicks(sku=["7", "007", "8"]), "catalogue": items(sku=[7, 8, 9])}, "'007' is not in the"),
        ({"frame": clicks(shown=["c", "a|z", "b"]), "offered": "shown"}, "row 1, column 'shown': the id 'z' is not"),
        ({"frame": clicks(shown=["c", "b", "b"]), "offered": "shown"}, "row 1, column 'sku': 'a' is not among"),
        ({"frame": clicks(shown=[["c"], [], ["b"]]), "offered": "shown"}, "row 1.*nothing is on offer"),
        ({"frame": clicks(shown="a b c a"), "offered": "shown"}, "'a' is offered twice"),
        ({"frame": clicks(shown="['a' 'b' ... 'c']"), "offered": "shown"}, "NumPy has printed"),
        (
            {"frame": clicks(sku="a", shown="a b"), "catalogue": items(sku=["a", "b", "a b"]), "offered": "shown"},
            r"may mean \['a b'\] or \['a', 'b'\]",
        ),
        ({"action": ["sku", "click"], "reward": None}, "must name one column"),
        ({"categorical": "knd"}, "Did you mean 'kind'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        read(**options)


def test_offered_needs_a_catalogue():
    with pytest.raises(ValueError, match="pass catalogue="):
        rl.Log.from_frame(clicks(shown="a"), **ROLES, offered="shown")


def test_a_later_log_keeps_its_items_in_the_first_ones_columns():
    first, later = read(), read(clicks(sku="d"), pd.DataFrame({"sku": ["d"], "kind": "hat", "price": 1, "more": 3}))
    rows = later.in_columns(first.columns)
    assert later.observations["sku"][0]["kind"].tolist() == [0]
    assert {name: x.tolist() for name, x in rows.observations["sku"][0].items()} == {"kind": [1], "price": [1]}
    assert rows.to_frame()["sku"].tolist() == ["d"] * 3
    assert len({id(data) for data in rows.batch("observations")["sku"].flat}) == 1
    with pytest.raises(ValueError, match="no column 'price'"):
        read(features="kind").in_columns(first.columns)
    with pytest.raises(ValueError, match="with a catalogue"):
        rl.Log.from_frame(clicks(), **ROLES).in_columns(first.columns)


def test_the_fingerprint_goes_by_the_ids():
    assert fingerprint(read()) == fingerprint(read(clicks()[::-1], items().iloc[[1, 0, 2]]))
    assert fingerprint(read(clicks(sku="a"))) != fingerprint(read(clicks(sku="x"), items(sku=list("xyz"))))


def test_a_later_logs_catalogue_replaces_the_items():
    later = read(clicks(sku="z"), items(sku=list("xyz")), features="price").columns
    assert read(features="price").columns.followed_by(later).catalogue.items.ids == tuple("xyz")


def test_a_frame_that_is_changed_in_place_is_read_again():
    catalogue, frame = read().catalogue, items()
    before = catalogue.read(frame)
    assert catalogue.read(frame) is before
    frame.loc[1, "price"] = 1
    assert catalogue.cells(catalogue.read(frame).data)["price"].tolist() == [5, 1, 7]
    frame.loc[1, "sku"] = "z"
    assert catalogue.read(frame).ids == ("a", "z", "c")


def test_the_way_from_rows_to_observations_needs_no_tensorflow():
    code = "import sys, tfagents_lite.core.catalogue; sys.exit('tensorflow' in sys.modules or 'pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

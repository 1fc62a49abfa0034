"""Files of every kind give the log that their table does, or a refusal that names the cause."""

import gzip
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from tables import OFFER_ROLES, offers

import tfagents_lite as rl
from tfagents_lite.system import limits

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}
ROLES = {"state": "x", "action": "a", "reward": "r", "episode": "id"}


def written(frame, path):
    WRITERS[path.suffixes[0][1:]](frame, path)
    return path


def assert_same(log, other):
    assert repr(log.labels) == repr(other.labels)  # Which tells True from 1.
    assert (log.observation_space, log.action_space) == (other.observation_space, other.action_space)
    pd.testing.assert_frame_equal(log.to_frame(), other.to_frame(), check_exact=True)
    np.testing.assert_array_equal(log.episodes, other.episodes)


def random_table(random, episodes=12, steps=10):
    rows = episodes * steps
    kinds = {
        "amount": lambda: (random.normal(size=rows) * 10.0 ** random.integers(-2, 6)).round(4),
        "count": lambda: random.integers(-50, 5000, rows),
        "bit": lambda: random.integers(2, size=rows),
        "boolean": lambda: random.random(rows) < 0.5,
        "word": lambda: random.choice(["café", "None", 'a "b", c', "two\nlines"], rows),
        "padded": lambda: random.choice(["00107", "00450", "12982"], rows),
        "hash": lambda: random.choice(["81ce12", "123456", "12e456", "cef339"], rows),
        "pack": lambda: random.choice([10, 20, 40], rows),
        "price": lambda: random.choice([9.99, 14.5, 20.0], rows),
    }
    columns = {name: kinds[kind]() for name, kind in zip("uvwxab", random.choice(list(kinds), 6), strict=True)}
    ids = [np.arange(episodes) * 7, [f"{n:04}" for n in range(episodes)], [f"c{n}" for n in range(episodes)]]
    times = [np.arange(steps), pd.date_range("2024-12-28", periods=steps, freq="13h")]
    columns |= {"id": np.repeat(ids[random.integers(3)], steps), "t": np.tile(times[random.integers(2)], episodes)}
    frame = pd.DataFrame(columns | {"r": kinds["amount"]()}).convert_dtypes(convert_floating=False)
    for name in random.choice(list("uvar"), 2):
        frame.loc[random.integers(rows), name] = None
    return frame.sample(frac=1, random_state=random)


@pytest.mark.parametrize("seed", range(25))
def test_a_table_gives_the_same_log_from_every_kind_of_file(seed, tmp_path):
    frame = random_table(np.random.default_rng(seed))
    roles = ROLES | {"state": list("uvwx"), "action": ["a", "b"], "order": "t", "missing": "drop"}
    log = rl.Log.from_frame(frame, **roles)
    kept = frame.dropna()
    assert sorted(log.to_frame()["id"]) == sorted(kept["id"]) and sorted(log.rewards) == sorted(kept["r"])
    for suffix in WRITERS:
        assert_same(rl.Log.from_csv(written(frame, tmp_path / f"log.{suffix}"), **roles), log)


@pytest.mark.parametrize(
    "name", ["a.csv.gz", "a.csv.zip", "a.tsv.bz2", "a.csv.xz", "a.jsonl.gz", "a.xlsx", "a.parquet"]
)
def test_a_packed_file_is_read_and_a_cut_off_one_is_named(name, tmp_path):
    path = written(offers(300), tmp_path / name)
    assert_same(rl.Log.from_csv(path, **OFFER_ROLES), rl.Log.from_frame(offers(300), **OFFER_ROLES))
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match=f"{name} is .*cut off"):
        rl.Log.from_csv(path, **OFFER_ROLES)


def test_a_file_that_unpacks_to_more_than_fits_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "log.csv.gz").write_bytes(gzip.compress(b"id,x,a,r\n" + b"1,2,3,4\n" * 10**6))
    monkeypatch.setattr(limits, "free_memory", lambda: 10**7)
    with pytest.raises(ValueError, match=r"log\.csv\.gz is too large.*Parquet"):
        rl.Log.from_csv(path, **ROLES)


def test_a_workbook_is_searched_for_its_one_table(tmp_path):
    def read(*sheets):
        with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
            pd.DataFrame({"about": ["Offers"]}).to_excel(book, sheet_name="notes")
            for number, sheet in enumerate(sheets):
                sheet.to_excel(book, sheet_name=f"year {number}", index=False, startrow=3, startcol=1)
        return rl.Log.from_csv(tmp_path / "log.xlsx", **OFFER_ROLES)

    assert len(read(offers(9))) == 9
    with pytest.raises(ValueError, match="sheet 'year 0', row 6, column 'profit': 'soon' is not a number"):
        read(offers(3).assign(profit=[1, "soon", 2]))
    with pytest.raises(ValueError, match="both sheet 'year 0' and sheet 'year 1'"):
        read(offers(9), offers(9))


@pytest.mark.parametrize("note_first", [False, True])
@pytest.mark.parametrize(("closing", "row"), [('5" pipe', 900), ('pipe of 5"', 900), ('5" pipe', 11)])
def test_a_stray_quote_swallows_no_rows(note_first, closing, row, tmp_path):
    def read(notes):
        lines = [("id,x,a,r", "note")] + [(f"{n},{n}.5,p,1", notes.get(n, "")) for n in range(1000)]
        (tmp_path / "log.csv").write_text("\n".join(",".join(x[::-1] if note_first else x) for x in lines))
        return rl.Log.from_csv(tmp_path / "log.csv", **ROLES)

    with pytest.raises(ValueError, match="row 12: the quote before 'call back"):
        read({10: '"call back', row: closing})
    assert len(read({10: '"call back,\non Monday"', row: closing})) == 1000


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_large_ids_stay_apart_beside_a_null(suffix, tmp_path):
    ids = [2**62 + n // 2 for n in range(10)]
    frame = pd.DataFrame({"id": pd.array([*ids, None], "Int64"), "x": 0.5, "a": "p", "r": 1})
    path = written(frame, tmp_path / f"log.{suffix}")
    if suffix == "jsonl":
        path.write_text("".join(json.dumps({"id": x, "x": 0.5, "a": "p", "r": 1}) + "\n" for x in [*ids, None]))
    assert rl.Log.from_csv(path, missing="drop", **ROLES).to_frame()["id"].tolist() == ids
    with pytest.raises(ValueError, match="column 'id': ids so large lose their last digits"):
        rl.Log.from_frame(frame.astype({"id": float}), missing="drop", **ROLES)


def test_ids_that_were_saved_as_floats_neither_split_nor_merge_episodes(tmp_path):
    def read(*ids):
        frame = pd.DataFrame({"id": ids, "x": 0.5, "a": "p", "r": 1})
        return rl.Log.from_csv(written(frame, tmp_path / "log.csv"), **ROLES)

    assert read("101", "102.0", "101.0").to_frame()["id"].tolist() == [101, 101, 102]
    with pytest.raises(ValueError, match="column 'id': ids so large lose their last digits"):
        read("1.23457E+17", "1.23457E+17")


def test_a_folder_of_parquet_files_is_read_in_their_numbers_order(tmp_path):
    for part in range(12):
        pd.DataFrame({"id": 1, "x": [part + 0.5], "a": "p", "r": part}).to_parquet(tmp_path / f"part.{part}.parquet")
    assert rl.Log.from_parquet(tmp_path, **ROLES).rewards.tolist() == list(range(12))


def test_partitions_and_categories_in_parquet_give_the_frames_spaces(tmp_path):
    frame = pd.DataFrame({"t": range(8), "week": [9, 10] * 4, "shop": ["007", "012"] * 4, "tier": [3, 5, 8, 3] * 2})
    frame = frame.assign(id=1, a="p", r=frame.t).astype({"tier": "category"})
    frame.to_parquet(tmp_path, partition_cols=["week", "shop"])
    roles = ROLES | {"state": ["week", "shop", "tier"]}
    assert_same(log := rl.Log.from_parquet(tmp_path, order="t", **roles), rl.Log.from_frame(frame, **roles))
    assert log.labels == {"shop": ["007", "012"], "tier": [3, 5, 8], "a": ["p"]}
    with pytest.raises(ValueError, match=r"an episode in several files.*order="):
        rl.Log.from_parquet(tmp_path, **roles)


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_dot_that_may_mark_thousands_needs_decimal(delimiter, tmp_path):
    (path := tmp_path / "log.txt").write_text("id,x,a,r\n1,950,p,1\n1,1.200,p,2\n".replace(",", delimiter))
    with pytest.raises(ValueError, match=r"row 3, column 'x': the dot in '1.200' may mark thousands.*decimal"):
        rl.Log.from_csv(path, **ROLES)
    for decimal, second in {",": 1200, ".": 1.2}.items():
        assert rl.Log.from_csv(path, decimal=decimal, **ROLES).observations["x"] == pytest.approx([950, second])


@pytest.mark.parametrize("mark", ["NULL", "NA", "N/A", "nan", "\\N", "#N/A"])
@pytest.mark.parametrize("column", ["id", "x", "a", "r"])
def test_marks_of_missing_values_are_empty_cells(mark, column, tmp_path):
    frame = pd.DataFrame({"id": list("77788"), "x": list("12345"), "a": list("pqpqp"), "r": list("01234")})
    frame.loc[1, column] = mark
    with pytest.raises(ValueError, match=f"row 3, column '{column}'.*marks a missing value"):
        rl.Log.from_csv(path := written(frame, tmp_path / "log.csv"), **ROLES)
    log = rl.Log.from_csv(path, missing="drop", **ROLES)
    assert log.rewards.tolist() == [0, 2, 3, 4] and log.episodes.tolist() == [0, 0, 1, 1]
    assert log.batch("steps").tolist() == [0, 2, 0, 1] and log.labels["a"] == ["p", "q"]


def test_marks_that_are_labels_stay():
    frame = pd.DataFrame({"id": 1, "x": ["EU", "NA", "APAC", "NULL"], "a": ["None", "gift", "NA", "gift"], "r": 1})
    log = rl.Log.from_frame(frame, missing="drop", categorical={"a": ["None", "gift", "NA"]}, **ROLES)
    assert len(log) == 3 and log.labels["x"] == ["APAC", "EU", "NA"]
    assert rl.Log.from_frame(frame[:2], missing="drop", **ROLES).labels["a"] == ["gift", "None"]
    assert len(rl.Log.from_frame(frame.assign(a="gift"), **ROLES).labels["x"]) == 4


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_row_of_totals_is_refused_unless_it_is_dropped(suffix, tmp_path):
    def read(*parts, **options):
        return rl.Log.from_csv(written(pd.concat(parts), tmp_path / f"log.{suffix}"), **ROLES, **options)

    frame = pd.DataFrame({"id": range(9), "x": np.arange(9) + 0.5, "a": 5, "r": [None, *range(8)]})
    total = pd.DataFrame([{"id": "Total", "x": frame.x.mean(), "a": 5, "r": frame.r.sum()}])
    for row, parts in {11: (frame, total), 2: (total, frame)}.items():
        with pytest.raises(ValueError, match=f"row {row}, column 'r': 28 is the sum of the other rows"):
            read(*parts, missing="drop")
    assert len(read(frame, total.assign(a=None), missing="drop")) == 8
    assert len(read(frame.assign(r=[1, -1] * 4 + [0]), total.assign(r=0))) == 10


@pytest.mark.parametrize("records", ["_delta_log/0.json", ".hoodie/0.commit", "metadata/v1.metadata.json"])
def test_a_table_that_keeps_its_replaced_files_is_refused(records, tmp_path):
    for file in (tmp_path / records, tmp_path / "data" / "0.parquet"):
        file.parent.mkdir()
        file.touch()
    for folder in (tmp_path, tmp_path / "data"):
        with pytest.raises(ValueError, match=r"is a table of (Delta Lake|Hudi|Iceberg).*from_frame"):
            rl.Log.from_parquet(folder, **ROLES)


def test_parquet_files_whose_types_differ_are_widened_or_refused(tmp_path):
    def read(*rewards):
        for part, r in enumerate(rewards):
            frame = pd.DataFrame({"id": [part], "x": 0.5, "a": "p", "r": r, "unused": [1, "one"][part]})
            frame.to_parquet(tmp_path / f"{part}.parquet")
        return rl.Log.from_parquet(tmp_path, **ROLES)

    assert read(1, 2.5).rewards.tolist() == [1, 2.5]
    with pytest.raises(ValueError, match=r"cannot be read as one type.*Field r "):
        read(1, "007")


def test_a_zip_holds_one_file_beside_what_macos_adds(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "log.csv.zip", "w") as archive:
        archive.writestr("log.csv", "id,x,a,r\n1,0.5,p,1\n")
        archive.writestr("__MACOSX/._log.csv", "\0")
    assert len(rl.Log.from_csv(path, **ROLES)) == 1
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more.csv", "id,x,a,r\n2,0.5,p,1\n")
    with pytest.raises(ValueError, match=r"must hold one file.*more\.csv"):
        rl.Log.from_csv(path, **ROLES)


def test_a_comma_in_a_number_does_not_hide_in_a_last_cell_that_rows_leave_out(tmp_path):
    def read(ending):
        (tmp_path / "log.csv").write_text(f"id,x,a,r,note\n1,0.5,p,900\n1,0.5,p,{ending}\n1,0.5,p,950\n")
        return rl.Log.from_csv(tmp_path / "log.csv", **ROLES)

    assert read("1250,late").rewards.tolist() == [900, 1250, 950]
    with pytest.raises(ValueError, match="row 3 has more cells than most, so 1,250 may be one number"):
        read("1,250")


def test_nested_json_is_refused_with_a_remedy(tmp_path):
    (tmp_path / "log.jsonl").write_text(json.dumps({"id": 1, "x": {"age": 30}, "a": "p", "r": 1}))
    with pytest.raises(ValueError, match=r"column 'x'.*json_normalize"):
        rl.Log.from_csv(tmp_path / "log.jsonl", **ROLES)


@pytest.mark.parametrize("words", [("no", "Yes"), ("N", "Y"), ("f", "t")])
def test_endings_may_be_words(words):
    frame = pd.DataFrame({"x": 0.5, "a": "p", "over": words * 2})
    log = rl.Log.from_frame(frame, state="x", action="a", terminated="over")
    assert log.terminated.tolist() == [False, True] * 2 and log.episodes.tolist() == [0, 0, 1, 1]

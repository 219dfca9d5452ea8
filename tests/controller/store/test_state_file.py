"""These tests cover the state file's format, its refusal, its size and its export."""

import contextlib
import csv
import io
import shutil
import sqlite3
from datetime import UTC, datetime
from pathlib import Path

import pytest
from click.testing import CliRunner

from joulepace import InputError
from joulepace.cli import history
from joulepace.controller.store import csv_export
from joulepace.controller.store.database import open_store
from joulepace.controller.store.records import Parked
from joulepace.learning.profiles import LoopProfile

from support import REPOSITORY
from support.web import Scene

FIXTURE = REPOSITORY / "tests/data/state_format_1.db"


@pytest.fixture
def path(tmp_path):
    # With what a URI would misread.
    return Path(shutil.copy(FIXTURE, tmp_path / "state ?#%41.db"))


def change(path, sql, *values):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(sql, values)


def exported(*words):
    result = CliRunner().invoke(history.command, list(map(str, words)), catch_exceptions=False)
    return list(csv.DictReader(io.StringIO(result.output)))


def check_what_must_last(store):
    """Check what every release must find in the fixture, and return both services' status."""
    assert store.load_ledger().saved_totals_j() == {
        ("xu4-1", "modelled"): 2483.144080673552,
        ("xu4-2", "modelled"): 333.6828520475259,
        ("xu4-3", "measured"): 1020.75,
    }
    assert store.load_parked() == [Parked("shop", "xu4-3", "off", "web3")]
    assert store.load_profiles("forces") == (
        LoopProfile("q-learning", 1000, 4, {"gss": -0.5, "fac2": 0.25}),
    )
    scene = Scene(store)
    blog = scene.service("blog", "isit-tql", [scene.node("xu4-1")], [], 0).status()
    assert [(each.freq_khz, each.visits, each.origin) for each in blog.learned] == [
        (600_000, 15, "probed"),
        (800_000, 4, "borrowed"),
        (600_000, 14, "probed"),
        (None, 2, "probing"),
    ]
    shop = scene.service("shop", "model", [scene.node("xu4-2")], [10], 0).status()
    # 50 samples are from the file, and up to 10 from the interval that has just run.
    assert 50 <= shop.learned[0].visits <= 60
    return blog, shop


def test_format_1_opens_whole(path):
    assert [each["service"] for each in exported(path)] == ["blog"] * 35 + ["shop"] * 5
    with open_store(path) as store:
        blog, shop = check_what_must_last(store)
    assert (blog.intervals, blog.qsr, shop.intervals) == (35, 32 / 35, 6)


def test_watched_time_of_format_1_becomes_the_baseline(path):
    change(path, "UPDATE intervals SET asked_khz = NULL WHERE service = 'shop'")
    before = exported(path)
    with open_store(path):
        assert exported(path) == before
    assert list(before[0])[-4:] == ["reason", "arm", "block", "power_coverage"]
    added = {(row["service"], row["arm"], row["block"], row["power_coverage"]) for row in before}
    assert added == {("blog", "policy", "", ""), ("shop", "baseline", "", "")}


def test_pruning_takes_only_the_oldest_intervals_of_each_service(path, monkeypatch):
    monkeypatch.setattr("joulepace.controller.store.database.PRUNE_BATCH_ROWS", 10)
    before = exported(path)
    with open_store(path) as store:
        assert [store.prune(keep=8) for _ in range(5)] == [True] * 4 + [False]
        assert exported(path) == before[27:]
        check_what_must_last(store)


@pytest.mark.slow
def test_a_pruned_file_stops_growing(path):
    sizes = []
    for _ in range(4):
        with open_store(path) as store:
            scene = Scene(store)
            scene.service("blog", "performance", [scene.node("xu4-1")], [1] * 100, 1e9)
            store.prune(keep=100)
        sizes.append(path.stat().st_size)
    assert sizes[0] > FIXTURE.stat().st_size
    assert sizes[3] == sizes[2]


def as_if_killed(path, sql):
    """Leave the change in the write-ahead log, as a process does that is killed."""
    twin = Path(shutil.copy(path, path.with_name("twin.db")))
    with contextlib.closing(sqlite3.connect(twin)) as database:
        database.executescript(sql)
        shutil.copy(f"{twin}-wal", f"{path}-wal")


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def swap(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


SPOILT = {
    "newer": (lambda path: change(path, "PRAGMA user_version = 9"), "version 9"),
    "newer, in its log": (lambda path: as_if_killed(path, "PRAGMA user_version = 9"), "version 9"),
    "a table lost, in its log": (lambda path: as_if_killed(path, "DROP TABLE parked"), "parked"),
    "a column lost": (lambda path: change(path, "ALTER TABLE models DROP memory"), "models"),
    "only its log": (lambda p: (as_if_killed(p, "DELETE FROM parked"), cut(p, 0)), "empty"),
    "one byte": (lambda path: cut(path, 1), "damaged"),
    "one page": (lambda path: cut(path, 4096), "damaged"),
    "a byte short": (lambda path: cut(path, -1), "damaged"),
    "a garbled schema": (lambda path: swap(path, b"CREATE TABLE", b"\xff" * 12), "damaged"),
    "an index that lies": (lambda path: swap(path, b"shopmodel", b"shipmodel"), "damaged"),
    "joules in words": (lambda p: change(p, "UPDATE energy SET energy_j = 'many'"), "damaged"),
    "text": (lambda path: path.write_text("a letter, long enough to be a header"), "damaged"),
    "foreign": (lambda p: (p.unlink(), change(p, "CREATE TABLE other (a)")), "another program's"),
    "foreign, and empty": (
        lambda path: (path.unlink(), change(path, "PRAGMA application_id = 7")),
        "another program's",
    ),
}


@pytest.mark.parametrize("kind", SPOILT)
def test_a_damaged_newer_or_foreign_file_is_refused_untouched(path, kind):
    def contents():
        return [each.exists() and each.read_bytes() for each in (path, Path(f"{path}-wal"))]

    spoil, message = SPOILT[kind]
    spoil(path)
    before = contents()
    with pytest.raises(InputError, match=message), open_store(path):
        pass
    assert contents() == before


def test_what_a_killed_controller_committed_is_there(path):
    as_if_killed(path, "DELETE FROM intervals WHERE service = 'blog'")
    assert len(exported(path)) == 5
    with open_store(path) as store:
        assert check_what_must_last(store)[0].intervals == 0


def test_an_empty_file_is_a_new_one(path):
    cut(path, 0)
    with open_store(path) as store:
        assert store.load_parked() == exported(path) == []


def test_the_export_can_be_narrowed(path, monkeypatch):
    monkeypatch.setattr(csv_export, "BATCH_ROWS", 7)
    (path.parent / "c.toml").write_text(f'state = "{path.name}"')
    [last] = exported(
        path.parent / "c.toml", "--service", "shop", "--since", "2023-11-14T22:13:10Z"
    )
    assert datetime.fromisoformat(last["ended_utc"]) == datetime.fromtimestamp(1.7e9 - 4, UTC)
    assert (last["policy"], last["requests"], last["basis"]) == ("model", "2030", "modelled")
    assert len(exported(path)) == 40
    assert sorted(path.parent.iterdir()) == [path.parent / "c.toml", path]
    assert path.read_bytes() == FIXTURE.read_bytes()


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r=1"])
def test_no_cell_is_a_formula(path, text):
    sql = "UPDATE intervals SET service = ?, reason = ?, power_w = NULL, load = -1"
    change(path, sql, text, 'a, "b"\n=1')
    row = exported(path)[0]
    assert row["service"].startswith("'")
    assert (row["reason"], row["power_w"], row["load"]) == ('a, "b" =1', "", "-1.0")


def test_a_bad_export_is_explained(path):
    for words, message in [
        ([path, "--service", "blgo"], 'did you mean "blog"'),
        ([path, "--since", "yesterday"], "must be like"),
        ([path.with_name("absent.db")], "no such file"),
        ([__file__], "not a state file"),
    ]:
        with pytest.raises(InputError, match=message):
            exported(*words)

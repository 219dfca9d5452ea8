"""These tests run `joulepace backup` on files that are in use, old or damaged."""

import contextlib
import shutil
import sqlite3

import pytest
from click.testing import CliRunner

from joulepace import InputError, JoulepaceError
from joulepace.cli import backup
from joulepace.controller.store import copies
from joulepace.controller.store.database import open_store
from joulepace.controller.store.records import Parked

from support import REPOSITORY

PARKED = Parked("blog", "b", "off", "b")


@pytest.fixture
def state(tmp_path):
    return shutil.copy(REPOSITORY / "tests/data/state_format_1.db", tmp_path / "state.db")


def save(source, output):
    words = [str(source), "-o", str(output)]
    result = CliRunner().invoke(backup.command, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def contents(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return list(database.iterdump()), database.execute("PRAGMA user_version").fetchone()


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_backup_of_a_file_in_use_has_its_newest_rows_and_replaces_the_last_one(state, tmp_path):
    output = tmp_path / "backup.db"
    (tmp_path / "blog.toml").write_text('state = "state.db"')
    with open_store(state) as store:
        save(state, output)
        store.save_parked("blog", [PARKED])
        save(tmp_path / "blog.toml", output)
        assert contents(output) == contents(state)
    with open_store(output) as store:
        assert PARKED in store.load_parked()


def test_an_old_file_is_copied_in_its_own_version_and_with_its_mode(state, tmp_path):
    state.chmod(0o640)
    before = files_in(tmp_path)
    output = tmp_path / "from-mktemp"
    output.touch()
    save(state, output)
    assert files_in(tmp_path) == {**before, output.name: output.read_bytes()}
    assert output.stat().st_mode & 0o777 == 0o640
    assert contents(output) == (contents(state)[0], (1,))


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("state.db", "the state file itself"),
        ("link.db", "the state file itself"),
        ("state.db-wal", "belongs to it"),
        ("notes.txt", "not an earlier backup"),
        ("other.db", "open in another program"),
        ("stopped.db", "a controller's own state file"),
        ("missing/backup.db", "not a folder"),
    ],
)
def test_a_backup_replaces_nothing_else(state, tmp_path, name, why):
    (tmp_path / "link.db").symlink_to(state)
    (tmp_path / "notes.txt").write_text("mine")
    with open_store(tmp_path / "stopped.db"):
        pass
    with open_store(tmp_path / "other.db"):
        before = files_in(tmp_path)
        with pytest.raises(InputError, match=why):
            save(state, tmp_path / name)
        assert files_in(tmp_path) == before


@pytest.mark.parametrize("kept_bytes", [0, 10, 20_000])
def test_a_damaged_file_does_not_replace_a_good_backup(state, tmp_path, kept_bytes):
    save(state, tmp_path / "backup.db")
    state.write_bytes(state.read_bytes()[:kept_bytes])
    before = files_in(tmp_path)
    with pytest.raises(InputError, match=r"state\.db is"):
        save(state, tmp_path / "backup.db")
    assert files_in(tmp_path) == before


def test_a_copy_that_fails_leaves_the_last_backup(state, tmp_path, monkeypatch):
    def fail(path):
        raise OSError("No space left on device")

    save(state, tmp_path / "backup.db")
    before = files_in(tmp_path)
    monkeypatch.setattr(copies, "sync_to_disk", fail)
    with pytest.raises(JoulepaceError, match=r"backup\.db was not written .No space"):
        save(state, tmp_path / "backup.db")
    assert files_in(tmp_path) == before

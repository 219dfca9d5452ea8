"""Making, authorising and revoking keys."""

import shutil

import pytest

from joulepace import InputError
from joulepace.wire import keys

from support.processes import run, run_json


@pytest.fixture
def folder(tmp_path):
    keys.create_controller_key(tmp_path / "keys")
    return tmp_path / "keys"


@pytest.mark.slow
def test_the_commands_make_list_and_revoke_private_keys(tmp_path):
    run("keys", "init", "keys", cwd=tmp_path)
    run("keys", "add", "keys", "xu4-1", cwd=tmp_path)
    run("keys", "add", "keys", "wall", "--role", "viewer", "--out", "screen", cwd=tmp_path)
    run("keys", "revoke", "keys", "wall", cwd=tmp_path)
    identity = keys.load_identity(tmp_path / "xu4-1-keys", "agent")
    assert identity.controller == keys.load_identity(tmp_path / "keys").public
    listed = run_json("keys", "list", "keys", cwd=tmp_path)
    assert listed == {"keys": [{"name": "xu4-1", "role": "agent", "public": identity.public}]}
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))
    assert all(identity.secret not in path.read_text() for path in tmp_path.glob("keys/**/*.json"))


def test_a_key_is_never_overwritten(folder, tmp_path):
    before = keys.load_identity(folder)
    with pytest.raises(InputError, match="never overwritten"):
        keys.create_controller_key(folder)
    with pytest.raises(InputError, match="never overwritten"):
        keys.issue(folder, "a", "agent", folder)
    keys.issue(folder, "a", "agent", tmp_path / "a")
    with pytest.raises(InputError, match="has a key already"):
        keys.issue(folder, "a", "agent", tmp_path / "b")
    assert keys.load_identity(folder) == before


def test_a_key_that_others_can_read_is_refused(folder):
    (folder / "key.json").chmod(0o644)
    with pytest.raises(InputError, match="chmod 600"):
        keys.load_identity(folder)


def test_a_name_cannot_leave_the_folder(folder):
    with pytest.raises(InputError, match="not valid"):
        keys.revoke(folder, "../key")


def test_the_keyring_follows_the_folder_and_skips_a_damaged_entry(folder, tmp_path):
    keyring = keys.Keyring(folder)
    public = keys.issue(folder, "a", "agent", tmp_path / "a").public
    (folder / "authorised/b.json").write_text("{")
    keyring.refresh()
    assert keyring.find(public).name == "a"
    keys.revoke(folder, "a")
    keyring.refresh()
    assert keyring.find(public) is None


def test_a_revocation_is_remembered_until_the_name_has_a_new_key(folder, tmp_path):
    made = keys.create_agent_key(tmp_path / "a", "a", keys.load_identity(folder).public)
    keys.authorise(folder, "a", made.public)
    assert keys.Keyring(folder).find(made.public) == made.peer
    keys.revoke(folder, "a")
    assert keys.is_revoked(folder, "a")
    keys.issue(folder, "a", "agent", tmp_path / "b")
    assert not keys.is_revoked(folder, "a")


def test_a_host_cannot_offer_the_key_of_another(folder, tmp_path):
    for other in (keys.load_identity(folder), keys.issue(folder, "b", "client", tmp_path / "b")):
        with pytest.raises(InputError, match=f"that of {other.name}"):
            keys.authorise(folder, "a", other.public)
    with pytest.raises(InputError, match="Z85"):
        keys.authorise(folder, "a", "a login banner")


def test_a_large_keyring_sees_a_revocation_at_once_and_an_edit_in_turn(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(keys, "MAX_CHECKED_FILES", 1)
    a, b, c = (keys.issue(folder, name, "agent", tmp_path / name).public for name in "abc")
    keyring = keys.Keyring(folder)
    keys.revoke(folder, "a")
    keyring.refresh()
    assert keyring.find(a) is None
    (folder / "authorised/b.json").write_text("{")
    for _ in range(4):
        keyring.refresh()
    assert (keyring.find(b), keyring.find(c).name) == (None, "c")


def test_no_key_is_accepted_while_anyone_can_write_to_the_folder(folder, tmp_path):
    public = keys.issue(folder, "a", "agent", tmp_path / "a").public
    keyring = keys.Keyring(folder)
    for mode, is_accepted in [(0o777, False), (0o700, True)]:
        (folder / "authorised").chmod(mode)
        keyring.refresh()
        assert bool(keyring.find(public)) == is_accepted


def test_a_stray_copy_or_a_dead_link_does_not_defeat_a_revocation(folder, tmp_path):
    public = keys.issue(folder, "a", "agent", tmp_path / "a").public
    shutil.copy(folder / "authorised/a.json", folder / "authorised/a-old.json")
    (folder / "authorised/gone.json").symlink_to("nowhere")
    keyring = keys.Keyring(folder)
    assert keyring.find(public)
    keys.revoke(folder, "a")
    keyring.refresh()
    assert keyring.find(public) is None


@pytest.mark.parametrize("entry", ["authorised", "authorised/a.json"])
def test_an_entry_that_anyone_could_have_written_is_not_accepted(folder, tmp_path, entry):
    public = keys.issue(folder, "a", "client", tmp_path / "a").public
    (folder / entry).chmod(0o777)
    assert keys.Keyring(folder).find(public) is None


def test_a_key_in_a_folder_that_anyone_can_write_to_is_refused(folder):
    folder.chmod(0o777)
    with pytest.raises(InputError, match="chmod o-w"):
        keys.load_identity(folder)

from concurrent.futures import ThreadPoolExecutor

from joulepace.learning.profiles import LoopProfile
from joulepace.pool import profile_store
from joulepace.pool.profile_store import FileProfileStore

PROFILE = LoopProfile("auto", 8, 2, {"static": 0.0})


def test_programs_that_save_at_once_keep_each_others_loops(tmp_path):
    def save(name):
        FileProfileStore(tmp_path / "state.json").write({name: [PROFILE]}, is_last=True)

    names = [f"loop-{number}" for number in range(16)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(save, names))
    store = FileProfileStore(tmp_path / "state.json")
    assert [store.read(name) for name in names] == [(PROFILE,)] * 16


def test_the_file_is_read_once_for_any_number_of_loops(tmp_path, monkeypatch):
    learned = {f"loop-{number}": [PROFILE] for number in range(100)}
    FileProfileStore(tmp_path / "state.json").write(learned, is_last=True)
    reads, load = [], profile_store.load_record
    monkeypatch.setattr(profile_store, "load_record", lambda *args: reads.append(1) or load(*args))
    store = FileProfileStore(tmp_path / "state.json")
    assert ({name: list(store.read(name)) for name in learned}, len(reads)) == (learned, 1)

"""Tests how the bytes of a user's file become text, and the check for a writable folder."""

import errno
import random
import subprocess
import sys
from dataclasses import dataclass

import pytest

from joulepace import InputError
from joulepace.common import files
from joulepace.common.files import replace_file

LONG_TRACE = "".join(f"{60 * minute};{minute % 97};\n" for minute in range(1, 300))
TEMPLATES = {
    "one key": 'name = "{}"\n',
    "comment": '# {}\nlisten = "tcp://127.0.0.1:5570"\n\n[[service]]\nname = "blog"\n',
    "board": 'name = "{}"\nextends = "odroid-xu4"\n\n[[cluster]]\ncpus = [4, 5, 6, 7]\n',
    "short trace": "time,requests,note\n0,10,{}\n60,12,\n120,9,\n",
    "long trace": "time;requests;note\n" + LONG_TRACE + "18000;3;{}\n",
}
WESTERN = [
    "café",
    "Büro Süd",
    "Straße",
    "Außenstelle",
    "São Paulo",
    "été à Orléans",
    "Århus køkken",
    "rack 1 \N{EN DASH} left",
    "cost — 5 €",
    "€",
    "“main” board",
    "Bob\N{RIGHT SINGLE QUOTATION MARK}s board",
    "50 °C",
    "10 µs ± 2",
    "© 2024 Acme™",
]
CYRILLIC = ["Плата", "Плата 1", "узел", "Сервер", "Блог компании", "Тестовая плата №2"]
ANY_SCRIPT = [*WESTERN, *CYRILLIC, "Größe", "Київ", "Łódź", "板子", "לוח", "🙂", "plain"]


@dataclass
class Record:
    name: str


def read(folder, data):
    (folder / "file").write_bytes(data)
    return files.read_text(folder / "file", 1 << 20)


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
@pytest.mark.parametrize(
    ("encoding", "mark", "phrases"),
    [
        ("utf-8", "", ANY_SCRIPT),
        ("utf-8", "\ufeff", ANY_SCRIPT),
        ("utf-16-le", "\ufeff", ANY_SCRIPT),
        ("utf-16-be", "\ufeff", ANY_SCRIPT),
        ("cp1252", "", WESTERN),
        ("cp1251", "", CYRILLIC),
    ],
    ids=["utf-8", "utf-8 with a mark", "utf-16-le", "utf-16-be", "cp1252", "cp1251"],
)
def test_text_reads_back(tmp_path, template, encoding, mark, phrases):
    for phrase in phrases:
        text = template.format(phrase)
        assert read(tmp_path, (mark + text).encode(encoding)) == text


def test_line_ends_become_newlines(tmp_path):
    assert read(tmp_path, b"a\r\nb\rc\n") == "a\nb\nc\n"


def test_an_empty_file_is_empty_text_without_a_warning(tmp_path, caplog):
    assert read(tmp_path, b"") == ""
    assert not caplog.records


@pytest.mark.parametrize(
    "data",
    [random.Random(1).randbytes(100_000), b"SQLite format 3\0", "a = 1".encode("utf-16-le")],
    ids=["random", "database", "utf-16 without a mark"],
)
def test_a_binary_file_is_refused(tmp_path, data):
    with pytest.raises(InputError, match="not a text file"):
        read(tmp_path, data)


def test_our_own_files_are_read_without_the_detector(tmp_path):
    files.save_record(tmp_path / "record", Record("Плата"), 1)
    (tmp_path / "board.toml").write_text('name = "Плата"', "utf-8")
    program = """
import dataclasses, pathlib, sys
from joulepace.common import files
record = dataclasses.make_dataclass("Record", [("name", str)])
name = files.load_record(pathlib.Path("record"), record, 1).name
assert files.read_toml(pathlib.Path("board.toml"), is_bundled=True) == {"name": name}
assert not {"bs4", "chardet"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-P", "-c", program], cwd=tmp_path, check=True)


def test_only_an_existing_folder_is_writable(tmp_path):
    files.check_writable_folder(tmp_path, "--out")
    (tmp_path / "file").touch()
    for name in ("file", "missing"):
        with pytest.raises(InputError, match=f"--out: .*{name} is not a folder that you can write"):
            files.check_writable_folder(tmp_path / name, "--out")


@pytest.mark.parametrize(
    ("encoding", "is_guess"), [("utf-8", False), ("utf-16", False), ("cp1251", True)]
)
def test_a_guessed_encoding_is_named_in_a_warning(tmp_path, caplog, encoding, is_guess):
    (tmp_path / "board.toml").write_text('name = "Плата в стойке"', encoding)
    files.read_text(tmp_path / "board.toml", 1000)
    assert ("board.toml is not UTF-8, and was read as windows-1251" in caplog.text) is is_guess


def test_a_full_disk_is_reported_with_the_files_name(tmp_path):
    def write(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=r"No space left on device: '.*/final\.npz'"):
        replace_file(tmp_path / "final.npz", write)
    assert list(tmp_path.iterdir()) == []

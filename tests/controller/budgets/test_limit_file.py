"""Reading a budget's `max_w_file`, as scripts and people write it."""

import os

import pytest

from joulepace import InputError
from joulepace.controller.budgets.limit_file import (
    FAILURES_TO_REPORT,
    HUNG_AFTER_S,
    LimitFile,
    parse_watts,
)

from support.processes import eventually


@pytest.mark.parametrize(
    "text", ["12.5", " 12.5 W\r\n", "12,5", "+1.25e1 watts", "# from the inverter\n12.50 # W\n\n"]
)
def test_the_usual_spellings_of_a_number_are_read(text):
    assert parse_watts(text) == 12.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "it is empty"),
        ("1,500", "thousands or a fraction"),
        *((text, "one number of watts") for text in ["-3", "nan", "inf", "12\n13", "2 kW", "80%"]),
    ],
)
def test_anything_else_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_watts(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read_and_0_is_a_limit(tmp_path, encoding):
    file = LimitFile(tmp_path / "battery.txt")
    file.path.write_text("0\r\n", encoding)
    file.read()
    assert file.watts == 0


def test_the_last_value_is_kept_and_only_a_failure_that_lasts_is_reported(tmp_path):
    file = LimitFile(tmp_path / "battery.txt", clock=lambda: 0.0)
    file.path.write_text("20")
    file.read()
    file.path.write_text("")
    file.read()
    assert (file.watts, file.problem) == (20, None)
    file.path.unlink()
    for _ in range(FAILURES_TO_REPORT):
        file.read()
    assert (file.watts, file.problem) == (
        20,
        f"{file.path}: cannot be read: No such file or directory",
    )
    file.path.write_text("15")
    file.read()
    assert (file.watts, file.problem) == (15, None)


def test_a_file_that_hangs_holds_nobody_up_and_is_reported(tmp_path):
    now_s = [0.0]
    file = LimitFile(tmp_path / "battery.txt", clock=lambda: now_s[0])
    os.mkfifo(file.path)
    file.start(wait_s=0.01)
    file.stop()
    assert file.problem is None
    now_s[0] += HUNG_AFTER_S + 1
    assert file.problem == f"{file.path}: reading it does not end"
    file.path.write_text("7")
    eventually(lambda: (file.watts, file.problem) == (7, None))

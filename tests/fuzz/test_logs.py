"""No text can corrupt the log or the terminal, and no statement can flood them."""

import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulepace.cli import logs

from support.processes import run
from support.strategies import WORDS, searching


@searching
@given(st.lists(st.text() | st.sampled_from(WORDS)).map("".join))
def test_no_text_steers_a_terminal_or_passes_for_a_line_of_the_log(text):
    first, *others = logs.plain(text).split("\n")
    assert all(line.isprintable() for line in (first, *others))
    assert all(line.startswith("  ") for line in others)
    assert first == text or not text.isprintable()


@pytest.mark.slow
def test_an_error_is_shown_plainly(tmp_path):
    shown = run("controller", tmp_path / "a\x1b]0;b\a.toml", status=2).stderr
    assert r"a\x1b]0;b\x07.toml" in shown


def test_a_statement_that_floods_the_log_is_thinned_out_and_no_other_is():
    now_s = 0.0
    throttle = logs.Throttle(lambda: now_s)

    def passed(line):
        record = logging.LogRecord("", logging.INFO, "router.py", line, "%s left", ("50%",), None)
        return record.getMessage() if throttle.filter(record) else None

    assert sum(bool(passed(1)) for _ in range(logs.LINES_AT_ONCE + 7)) == logs.LINES_AT_ONCE
    assert passed(2) == "50% left"
    now_s += 1
    assert [passed(1), passed(1)] == ["50% left (7 like it were left out)", None]

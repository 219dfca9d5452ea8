"""These tests read traces of load in each format, and check the message for a bad one."""

import pytest

from joulepace import InputError
from joulepace.sim.trace import read_trace

CLEAN = "time,requests\n1995-07-10T23:59:40,5\n1995-07-11T00:00:00,0\n1995-07-11T00:00:20,12\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *bounds, encoding="utf-8"):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return read_trace(tmp_path / "t.csv", *bounds).counts

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " ", " , ")),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.upper(),
        "Requests over time\n\n# exported\n" + CLEAN + ",\n",
        "Requests,Host,Timestamp\n5,a,805420780\n0,a,805420800\n12,a,805420820\n",
        "time,requests\n805420780000,5\n805420800000,0\n805420820000,12\n",
        "time;requests\n10.07.1995 23:59:40;5,0\n11.07.1995 00:00:00;0\n11.07.1995 00:00:20;12\n",
        "time,requests\n7/10/1995 11:59:40 PM,5\n7/11/1995 12 AM,0\n7/11/1995 12:00:20 AM,12\n",
        "time,requests\n19950710235940,5\n19950711000000,0\n19950711000020,12\n",
        "time,requests\n805420780e9,5\n805420800e9,0\n805420820e9,12\n",
        CLEAN.replace("1995-07-10T", "10/Jul/1995:").replace("1995-07-11T", "11/Jul/1995:"),
        "time,requests\n" + "\n".join(reversed(CLEAN.splitlines()[1:])),
    ],
)
def test_every_spelling_reads_the_same(read, text):
    assert read(text) == [5, 0, 12]
    assert read(text, "1995-07-11") == [0, 12]
    assert read(text, None, "11 July 1995 00:00:20") == [5, 0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encodings(read, encoding):
    assert read(CLEAN, encoding=encoding) == [5, 0, 12]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("time,requests\n", "no rows"),
        (CLEAN.replace(",12", ",many"), "line 4: 'many' is not a count"),
        (CLEAN.replace(",12", ",-1"), "line 4: '-1' is not a count"),
        (CLEAN.replace(",12", ","), "line 4: '' is not a count"),
        (CLEAN.replace(",12", ",1.200"), "line 4: '1.200' may be thousands or a fraction"),
        (CLEAN.replace(",12", ",1,200"), "line 4: .* does not have the header's columns"),
        (CLEAN + "total,17\n", "line 5: 'total' is not a time"),
        (CLEAN + "1995-07-11T00:00:20,1\n", "line 5: the time .* appears twice"),
        (CLEAN + "1995-07-11T00:05:20,1\n", "line 5: .* comes 300 s after the row before"),
        ("time,requests\n01/01/2024,1\n01/02/2024,1\n", "line 2: .* day first or second"),
        ("time,requests\n45292.0,1\n45292.0007,1\n", "line 2: .* spreadsheet's day number"),
        ("time,requests\n1,0\n2,0\n", "hold no request"),
    ],
)
def test_what_is_unclear_names_its_line(read, text, message):
    with pytest.raises(InputError, match=f"t.csv: .*{message}"):
        read(text)


def test_times_of_day_run_past_midnight(read):
    assert read("time,requests\n23:59:40,5\n00:00:00,0\n00:00:20,12\n") == [5, 0, 12]


def test_bounds(read):
    with pytest.raises(InputError, match="it runs from 1995-07-10T23:59:40 to 1995-07-11T00:00:20"):
        read(CLEAN, "1996-01-01")
    with pytest.raises(InputError, match="--from '10/07/1995' is not a clear time"):
        read(CLEAN, "10/07/1995")

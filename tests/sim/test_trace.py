"""These tests read traces of load in each format, and check the message for a bad one."""

import pytest

from joulepace import InputError
from joulepace.controller.store.csv_export import write_csv
from joulepace.sim.trace import Trace, read_trace

from support.processes import run, run_json
from support.reports import state_file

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
        CLEAN.replace("time,requests", "period,count"),
        CLEAN.replace("time,requests", '"Time","sum(rate(http_requests_total{job=""a,b""}[5m]))"'),
        CLEAN.replace("time,requests", "Traffic, by day\n\nZeit,web-1").replace(",", ";"),
        CLEAN.replace("time,requests", ",blog"),
        CLEAN.replace("time,requests\n", ""),
        "Series,Time,Value\na,805420780,5\na,805420800,0\na,805420820,12\n",
        CLEAN + "Total,17\n",
        CLEAN + "\nGrand total:,17\nAverage,5.7\nExported from the dashboard\n",
        CLEAN.replace("requests", "requests\nUTC,1/s"),
        CLEAN.replace("time,requests", "when,blog\n(UTC),(requests)"),
        CLEAN.replace("requests", "requests,note").replace(",0\n", ',0,"down,\n\n7,for a while"\n'),
        CLEAN.replace("time,requests", 'A 5" rack,"open\ntime,"requests\n(all)"'),
        "time,requests\n34890.999769,5\n34891,0\n34891.000231,12\n",
        "time;requests\n34890,999769;5\n34891;0\n34891,000231;12\n",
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
        (CLEAN.replace(",12", ","), "line 4: the cell for a count of requests is empty"),
        (CLEAN.replace(",12", ",1.200"), "line 4: '1.200' may be thousands or a fraction"),
        (
            CLEAN.replace(",12", ",1,200"),
            "line 4: '1,200' may be one count with a comma for thousands",
        ),
        (CLEAN.replace(",12", ",1,a"), "line 4: .* does not have the header's columns"),
        (CLEAN.replace(",12", ",1e308"), "line 4: '1e308' is too large"),
        (CLEAN.replace("1995-07-11T00:00:00", ""), "line 3: the time is empty"),
        (CLEAN.replace(",0\n", ',0,"open\n'), "line 3: a quotation mark is never closed"),
        ('time,requests,note\n0,5,"a\nb"\n20,x,\n', "line 4: 'x' is not a count"),
        ("Time,web-1,web-2\n0,1,2\n20,3,4\n", "line 1: the columns 'web-1', 'web-2' could each"),
        ("Time,http_requests_total\n0,100\n20,130\n", "may be a running total"),
        ("time;requests\n0;900\n20;1,500\n", "line 3: '1,500' may be thousands or a fraction"),
        ("time,requests\n2:00,1\n2:30,1\n2:00,1\n", "appears twice.* UTC if the clocks changed"),
        (CLEAN + "later,17\n", "line 5: 'later' is not a time"),
        (CLEAN + "1995-07-11T00:00:20,1\n", "line 5: the time .* appears twice"),
        (CLEAN + "1995-07-11T00:05:20,1\n", "line 5: .* comes 300 s after the row before"),
        ("time,requests\n01/01/2024,1\n01/02/2024,1\n", "line 2: .* day first or second"),
        ("time,requests\n45292.0,1\n45292.5,1\n", "line 2: .* spreadsheet's day number"),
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


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (",", ["900", '"1,500"'], [900, 1500]),
        ("\t", ["1,500", "1,234,567"], [1500, 1_234_567]),
        (",", ['"1,500.5"', "2.250"], [1500.5, 2.25]),
        (";", ["900", "1.500"], [900, 1500]),
        (";", ["0,25", "1,500"], [0.25, 1.5]),
        (",", ["0.125", "1.500", "3"], [0.125, 1.5, 3]),
        (",", ["900", "1 500"], [900, 1500]),
    ],
)
def test_a_mark_in_a_count_is_read_as_the_column_shows(read, separator, cells, expected):
    rows = [("time", "requests"), *enumerate(cells)]
    assert read("".join(f"{time}{separator}{count}\n" for time, count in rows)) == expected


@pytest.mark.parametrize(
    ("text", "step_s"),
    [
        ("time,requests\nmin,count\n0,1\n5,2\n", 300),
        ("time (ms),requests\n0,1\n500,2\n", 0.5),
        ("hour,visits\n0,1\n1,2\n", 3600),
        ("date,requests\n45292,1\n45293,2\n", 86_400),
        ("seconds,requests\n45292,1\n45292.5,2\n", 0.5),
    ],
)
def test_plain_times_have_the_unit_that_the_file_names(tmp_path, text, step_s):
    (tmp_path / "t.csv").write_text(text)
    assert read_trace(tmp_path / "t.csv") == Trace([1, 2], step_s)


def test_a_column_that_is_taken_for_the_requests_is_named(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN.replace("requests", "blog"))
    [note] = read_trace(tmp_path / "t.csv").notes
    assert note == "the column 'blog' is taken as the requests in each 20 s"


@pytest.fixture
def history(tmp_path):
    def history(*rows):
        """Export intervals that are given as their end, duration, requests and service."""
        intervals = [
            {
                "ended_unix_s": 1.8e9 + end_s,
                "duration_s": span_s,
                "requests": count,
                "service": name,
            }
            for end_s, span_s, count, name in rows
        ]
        with (tmp_path / "h.csv").open("w") as out:
            write_csv(state_file(tmp_path / "state.db", intervals), out, None, None)
        return tmp_path / "h.csv"

    return history


def test_history_is_read_at_equal_steps_and_without_its_gaps(history):
    path = history(
        (20, 20, 100, "a"), (40.02, 20.02, 1001, "a"), (100, 59.98, 0, "a"), (4000, 20, 40, "a")
    )
    trace = read_trace(path)
    assert (trace.counts, trace.step_s) == (pytest.approx([100, 1000, 0, 0, 0, 40]), 20)
    assert trace.notes == ["3880 s in which nothing was recorded are left out"]
    assert read_trace(path, end="2027-01-15T08:01Z").counts == pytest.approx([100, 1000])


def test_the_history_of_several_services_is_refused_with_the_way_to_export_one(history):
    with pytest.raises(InputError, match=r"several services \(api, blog\).*history --service NAME"):
        read_trace(history((20, 20, 5, "blog"), (20, 20, 7, "api"), (40, 20, 5, "blog")))


@pytest.mark.slow
def test_history_simulates_as_the_plain_table_does(history, tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN)
    exported = history((20, 20, 5, "a"), (40, 20, 0, "a"), (900, 20, 12, "a"))
    words = "simulate", "--policy", "schedutil", "--seeds", 1, "--nodes", 1, "--load"
    assert run_json(*words, exported)["results"] == run_json(*words, tmp_path / "t.csv")["results"]
    assert "840 s in which nothing was recorded" in run(*words, exported).stderr

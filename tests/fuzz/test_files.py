"""Fuzzes the files that users type and those that we store, both valid and damaged."""

import dataclasses
import json
import math
import re
import shutil
import tomllib
from datetime import UTC, datetime, timedelta

import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from joulepace import InputError, board_configs
from joulepace.agent import saved_settings
from joulepace.common import files
from joulepace.controller.config import load_config
from joulepace.firmware_tools.config_ini import ConfigIni
from joulepace.firmware_tools.deploy.inventory import load_inventory
from joulepace.learning.profiles import LoopProfile
from joulepace.pool import profile_store
from joulepace.qtm.case import load_case
from joulepace.sim.trace import Trace, read_trace
from joulepace.wire import job_messages, keys

from support import DATA, REPOSITORY
from support.qtm_reference import PLANE_CASES, REFERENCES
from support.strategies import altered, as_toml, damaged, is_clear, searching, sound


def examples(page):
    texts = re.findall("```toml\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    return [tomllib.loads(text) for text in texts]


def load_board(path):
    return board_configs.load(str(path))


SERVICE = examples("README.md")[0]["service"][0]
NGINX = {"log": "udp://127.0.0.1:5514", "status": "http://127.0.0.1:81/status"}
PROMETHEUS = {"url": "http://127.0.0.1:9090", "latency_s": "a", "requests_per_s": "b", "lag_s": 5}
CONFIG = {
    "format": 1,
    "listen": "tcp://127.0.0.1:5570",
    "state": "state.db",
    "keys": "keys",
    "service": [
        {**SERVICE, "freqs_mhz": [600], "learning": {"alpha": 0.3}, "parking": {"enabled": True}},
        {"name": "b", "target_ms": 5, "nodes": ["b"], "nginx": NGINX, "statistic": "p99"},
        {"name": "c", "target_ms": 5, "nodes": ["c"], "prometheus": PROMETHEUS, "interval_s": 1},
    ],
}
INVENTORY = {
    "controller": "tcp://10.0.0.1:5570",
    "keys": "keys",
    "ssh_config": "~/.ssh/config",
    "defaults": {"board": "odroid-xu4", "options": ["--no-sensors"]},
    "host": [{"name": "a", "ssh": "me@a", "workers": 2}, {"name": "b", "prefix": "/home/me"}],
}
BOARD = {
    **tomllib.loads((REPOSITORY / "board-configs/odroid-xu3-lite.toml").read_text()),
    "ina231": [{"rail": "x", "i2c_address": 64, "i2c_bus": "12c70000.i2c", "shunt_ohm": 0.01}],
    "meter": [{"model": "smartpower3", "port": "socket://127.0.0.1:23", "baud": 9600, "ch1": "b"}],
}
SETTINGS = {
    "configuration": (load_config, [CONFIG]),
    "case": (load_case, [*(reference["case"] for reference in REFERENCES), *PLANE_CASES.values()]),
    "board": (load_board, [BOARD]),
    "inventory": (load_inventory, [INVENTORY]),
}
for_every_kind = pytest.mark.parametrize(("load", "tables"), SETTINGS.values(), ids=SETTINGS)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "file.toml"


def outcome(load, path, content):
    """Return what is loaded, or else the refusal, which must name the file and leave it alone."""
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes(content)
    try:
        return load(path)
    except InputError as error:
        refusal = error
    assert is_clear(refusal)
    assert str(refusal).startswith(str(path))
    assert path.read_bytes() == content
    return refusal


def is_finite(result):
    """Return True, or raise `ValueError` if a number in the result is not finite."""
    return bool(json.dumps(dataclasses.asdict(result), allow_nan=False))


@for_every_kind
def test_settings_mean_the_same_however_an_editor_saves_them(path, load, tables):
    text = "# café\n" + as_toml(tables[0])
    expected = outcome(load, path, text)
    assert not isinstance(expected, InputError)
    for encoding, newline in [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]:
        assert outcome(load, path, text.replace("\n", newline).encode(encoding)) == expected


@for_every_kind
@searching
@given(st.data())
def test_a_wrong_value_or_byte_in_settings_is_refused_clearly(path, load, tables, data):
    table = data.draw(st.sampled_from(tables))
    wrong = altered(table).map(as_toml)
    result = outcome(load, path, data.draw(wrong | wrong | damaged(as_toml(table).encode())))
    assert isinstance(result, InputError) or is_finite(result)


@for_every_kind
@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("new = 1\nformat = 2", "format: 2 is not valid; it must be 1; a higher one takes a newer"),
        ("#" * (files.MAX_SETTINGS_BYTES + 1), "larger than the limit of 1 MiB"),
        ("\na" + ".a" * 2000 + " = 1", "line 2: a key may have up to 32 parts"),
        ("[a" + ' . \'a\'."\\""' * 2000 + "]", "a key may have up to 32 parts"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("format = 0x" + "f" * 5000, "so long a number"),
        ("format =\xa01", "type its spaces and quotes again"),
    ],
    ids=["newer", "large", "dotted", "quoted", "nested", "digits", "pasted"],
)
def test_a_refusal_names_its_cause(path, load, tables, text, reason):
    assert reason in str(outcome(load, path, text))


LEASE = saved_settings.SettingsRecord(
    "boot", {"4": {"scaling_min_freq": "1", "scaling_max_freq": "2"}}
)
records = st.just(LEASE) | st.one_of(
    map(
        sound,
        [keys.Identity, keys.Peer, job_messages.JobSpec, job_messages.JobProgress, LoopProfile],
    )
)


@searching
@given(records, st.data())
def test_a_record_reads_back_and_a_damaged_one_is_refused_or_still_valid(path, record, data):
    def load(path):
        return files.load_record(path, type(record), 1)

    files.save_record(path, record, 1)
    saved = path.read_bytes()
    assert load(path) == record
    newer = json.dumps({**json.loads(saved), "format": 2, "new": 1})
    assert "upgrade joulepace" in str(outcome(load, path, newer))
    result = outcome(
        load, path, data.draw(damaged(saved) | altered(json.loads(saved)).map(json.dumps))
    )
    if not isinstance(result, InputError):
        files.save_record(path, result, 1)
        assert load(path) == result


def test_a_record_that_could_not_be_loaded_again_does_not_replace_the_last(tmp_path):
    files.save_record(tmp_path / "record", LEASE, 1)
    with pytest.raises(OSError, match="limit of 1 MiB"):
        files.save_record(
            tmp_path / "record", saved_settings.SettingsRecord("x" * (1 << 20), {}), 1
        )
    assert files.load_record(tmp_path / "record", saved_settings.SettingsRecord, 1) == LEASE


@searching
@given(st.sampled_from(["secret", "public"]), st.integers(0, 39), st.sampled_from("0a#%~ é"))
def test_a_key_with_a_wrong_letter_is_refused(tmp_path_factory, half, index, letter):
    secret = "joulepace0" * 4
    pair = {"secret": secret, "public": zmq.curve_public(secret.encode()).decode()}
    wrong = {**pair, half: pair[half][:index] + letter + pair[half][index + 1 :]}
    path = tmp_path_factory.mktemp("key") / keys.KEY_FILE
    path.touch(0o600)
    fields = {"format": 1, "name": "a", "role": "agent", "controller": pair["public"], **wrong}
    result = outcome(lambda path: keys.load_identity(path.parent), path, json.dumps(fields))
    # Curve25519 ignores some bits at a secret's two ends.
    if half == "public" or 5 <= index < 35:
        assert isinstance(result, InputError) == (wrong != pair)


def test_every_value_of_a_loop_table_in_format_1_is_read_and_kept(tmp_path):
    stored = json.loads((DATA / "loops_format_1.json").read_text())["loops"]
    store = profile_store.FileProfileStore(shutil.copy(DATA / "loops_format_1.json", tmp_path))
    store.write({"another": [LoopProfile("auto", 1, 1, {})]}, is_last=True)
    assert stored["mine"][0]["values"]
    assert {name: list(map(dataclasses.asdict, store.read(name))) for name in stored} == stored


TIMES = {
    "iso": datetime.isoformat,
    "log": lambda moment: f"{moment:%d/%b/%Y:%H:%M:%S}",
    "seconds": lambda moment: f"{moment.timestamp():.0f}",
    "milliseconds": lambda moment: f"{moment.timestamp() * 1000:.0f}",
}


def trace_text(counts, start_s=804_556_800, step_s=60, form="iso", separator=",", order=1):
    start = datetime.fromtimestamp(start_s, UTC)
    times = (TIMES[form](start + timedelta(seconds=index * step_s)) for index in range(len(counts)))
    rows = [("time", "requests"), *list(zip(times, map(str, counts), strict=True))[::order]]
    return "".join(separator.join(row[::order]) + "\n" for row in rows)


@searching
@given(
    st.lists(st.integers(1, 10**9), min_size=2, max_size=6),
    st.integers(3 * 10**8, 19 * 10**8),
    st.sampled_from([1, 60, 3600, 86_400]),
    st.sampled_from(list(TIMES)),
    st.sampled_from(",;\t| "),
    st.sampled_from([1, -1]),
)
def test_a_trace_reads_back_in_any_spelling_and_order(
    path, counts, start_s, step_s, form, separator, order
):
    text = trace_text(counts, start_s, step_s, form, separator, order)
    assert outcome(read_trace, path, text) == Trace(counts, step_s)


def test_seconds_that_happen_to_spell_a_date_in_one_row_are_seconds(path):
    text = trace_text([1, 2, 3], start_s=2001010100, form="seconds")
    assert outcome(read_trace, path, text) == Trace([1, 2, 3], 60)


@searching
@given(st.sampled_from(list(TIMES)), st.integers(2, 4), st.data())
def test_a_damaged_trace_is_refused_or_can_be_played(path, form, rows, data):
    text = trace_text([7] * rows, form=form)
    trace = outcome(read_trace, path, data.draw(damaged(text.encode())))
    if not isinstance(trace, InputError):
        assert 0 < trace.step_s < math.inf
        assert 0 <= min(trace.counts) <= max(trace.counts) < math.inf


INI = b'[generic]\r\n; a comment\r\nddr_freq=825 ; MHz\r\noverlays="a b"\r\n[overlay_x]\r\nvout=dvi'


@searching
@given(damaged(INI), st.sampled_from([("ddr_freq", "633"), ("overlays", ""), ("vout", "hdmi")]))
def test_an_edit_of_any_config_ini_changes_its_one_setting(data, change):
    try:
        ini = ConfigIni(data)
        assert bytes(ini) == data
        before = ini.settings
        ini.set(*change)
    except InputError as error:
        verdict = is_clear(error)
    else:
        verdict = ConfigIni(bytes(ini)).settings == before | dict([change])
        assert all(map(is_clear, ini.warnings()))
    assert verdict

"""The `[[node]]` table."""

import dataclasses
import re
import tomllib
from pathlib import Path

import pytest

from joulepace.common.schema import FieldError, parse
from joulepace.controller.power.models import MODELS
from joulepace.controller.power.settings import (
    NodeSettings,
    PlugSettings,
    WakeOnLanSettings,
    check_nodes,
)

from support import REPOSITORY

MAC = "00:1e:06:aa:0b:cc"
PAGE = (REPOSITORY / "docs/switches.md").read_text()


@pytest.mark.parametrize(
    ("url", "origin"),
    [
        ("Plug-1.example", "http://plug-1.example"),
        ("192.0.2.5:8080", "http://192.0.2.5:8080"),
        ("http://192.0.2.5:80/", "http://192.0.2.5"),
        ("https://[2001:db8::1]", "https://[2001:db8::1]"),
    ],
)
def test_a_url_has_one_spelling(url, origin):
    assert PlugSettings("shelly", url).origin == origin


@pytest.mark.parametrize(
    "url", ["http://admin:hunter2@plug", "plug/cm?password=hunter2", "ftp://plug", "", "*", "a:0"]
)
def test_a_bad_url_is_refused_and_not_quoted(url):
    with pytest.raises(FieldError, match=r"plug\.url: not valid") as caught:
        parse(NodeSettings, {"name": "a", "plug": {"model": "tasmota", "url": url}})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "mac", [MAC, "00-1E-06-AA-0B-CC", "001e.06aa.0bcc", "001E06AA0BCC", "0:1e:6:aa:b:cc"]
)
def test_a_mac_may_have_any_usual_spelling(mac):
    assert parse(WakeOnLanSettings, {"mac": mac}).mac_bytes.hex(":") == MAC


@pytest.mark.parametrize("keys", [{"mac": MAC[3:]}, {"address": "[::1]:9"}, {"address": "a b"}])
def test_a_bad_mac_or_address_is_refused(keys):
    with pytest.raises(FieldError, match=next(iter(keys))):
        parse(WakeOnLanSettings, {"mac": MAC, **keys})


@pytest.mark.parametrize(
    ("second", "error"),
    [
        (NodeSettings("a"), r"node\[a\].name: a has two"),
        (NodeSettings("b", PlugSettings("tasmota", "http://plug:80/")), r"node\[b\].plug: .* of a"),
        (NodeSettings("b", None, WakeOnLanSettings("001E06AA0BCC")), r"\.mac: .* of a"),
    ],
)
def test_nothing_may_be_used_twice(second, error):
    first = NodeSettings("a", PlugSettings("shelly", "plug"), WakeOnLanSettings(MAC))
    check_nodes([first, NodeSettings("c", PlugSettings("shelly", "plug", channel=1))])
    with pytest.raises(FieldError, match=error):
        check_nodes([first, second])


def test_the_example_loads_and_is_described():
    tables = tomllib.loads(re.search("```toml\n(.*?)```", PAGE, re.DOTALL)[1])["node"]
    first, second = (parse(NodeSettings, table).with_paths_from(Path("/etc")) for table in tables)
    assert first.plug.password_file == "/etc/plug-password"
    assert (first.can_wake, second.can_wake, NodeSettings("c").can_wake) == (True, True, False)
    assert not first.can_cut_power
    assert NodeSettings("c", dataclasses.replace(first.plug, hard_off=True)).can_cut_power
    assert first.describe().startswith("shelly plug at http://192.168.1.50, channel 0, metered")
    assert second.describe() == "Wake-on-LAN for 00:1e:06:aa:bb:cc to 255.255.255.255:9"


def test_every_key_and_model_is_documented():
    tables = NodeSettings, PlugSettings, WakeOnLanSettings
    names = [*MODELS, *(field.name for table in tables for field in dataclasses.fields(table))]
    assert [name for name in names if f"`{name}`" not in PAGE] == []

"""What `joulepace controller --check` says of budgets, switches and shared nodes."""

import pytest

from support.processes import run

pytestmark = pytest.mark.slow

CONFIG = """
[[service]]
name = "blog"
target_ms = 80
nodes = ["xu4-*"]
cgroup = "system.slice/blog.service"
haproxy = { socket = "admin.sock", frontend = "web", backend = "nodes" }
parking = { power_off = ["halt-node", "{node}"] }

[[budget]]
name = "site"
nodes = ["*"]
max_w = 25
max_w_file = "battery.txt"

[[node]]
name = "xu4-1"
plug = { model = "shelly", url = "127.0.0.1:1", password_file = "password" }
"""


def test_it_shows_them_and_tries_the_files_that_they_name(tmp_path):
    path = tmp_path / "c.toml"
    path.write_text(CONFIG)
    refusal = run("controller", path, "--check", status=2).stderr
    assert f"node[xu4-1].plug.password_file: {tmp_path}/password cannot be read" in refusal
    (tmp_path / "password").write_text("open sesame\n")
    warning = run("controller", path, "--check", "--json").stderr
    assert f"Warning: budget[site].max_w_file: {tmp_path}/battery.txt: cannot be read" in warning
    (tmp_path / "battery.txt").write_text("12.5\n")
    done = run("controller", path, "--check")
    assert (done.stderr, "sesame" in done.stdout) == ("", False)
    for words in [
        "cgroup   system.slice/blog.service",
        "parking  powers off xu4-1, idles any others",
        "off by   halt-node '{node}'",
        "Budget site: up to 25 W",
        "battery.txt, which holds 12.5 W now",
        "Node xu4-1: shelly plug at http://127.0.0.1:1, channel 0",
    ]:
        assert words in done.stdout

"""What deploy decides and writes, without a host."""

import dataclasses
import functools
import re
import subprocess
import sys
import zipfile

import pytest

from joulepace import InputError, JoulepaceError
from joulepace.cli import deploy
from joulepace.firmware_tools.deploy import paths as layout
from joulepace.firmware_tools.deploy import payload
from joulepace.firmware_tools.deploy import systemd_units as units
from joulepace.firmware_tools.deploy.code_plan import ALL_NEEDS, APT
from joulepace.firmware_tools.deploy.enrolment import needs_key
from joulepace.firmware_tools.deploy.inventory import Host, Inventory, load_inventory
from joulepace.firmware_tools.deploy.paths import Layout
from joulepace.firmware_tools.deploy.plan import plan_install, plan_uninstall, wanted_files
from joulepace.firmware_tools.deploy.ssh import HostError
from joulepace.firmware_tools.deploy.start import COMMANDS
from joulepace.firmware_tools.deploy.steps import Facts, HostKey
from joulepace.wire import keys
from joulepace.wire.client import ask_status

from support import REPOSITORY
from support.processes import program_or_skip, run

PAYLOAD = payload.gather()
PLACE = Layout(Host(name="xu4-1"), "tcp://10.0.0.1:5570")
SAMPLER = "joulepace/agent/_sampler"
ARM = ".cpython-311-arm-linux-gnueabihf.so"
BARE = Facts(
    suffix=ARM,
    libc="2.36",
    include="/usr/include/python3.11",
    has_systemd=True,
    missing=tuple(each for each in ALL_NEEDS if each != APT),
    files={},
    code={},
    key=None,
    governor_files=(),
    is_running=False,
    starts_at_boot=False,
)
HEAD = 'controller = "tcp://10.0.0.1:5570"\nkeys = "keys"\n'


def changes(facts, code=PAYLOAD):
    return plan_install(PLACE, code, facts, None, None).changes


def installed(**differences):
    receipt = plan_install(PLACE, PAYLOAD, BARE, None, None).finish[-1].arguments
    facts = {
        "missing": (),
        "files": wanted_files(PLACE, BARE, None) | {receipt["path"]: receipt["text"]},
        "code": PAYLOAD.digests | {stem + ARM: "" for stem in PAYLOAD.stems(False)},
        "is_running": True,
        "starts_at_boot": True,
    }
    return dataclasses.replace(BARE, **facts | differences)


def test_a_bare_board_gets_a_compiler_unless_a_wheel_fits(tmp_path):
    assert "gcc python3-dev cython3" in changes(BARE)[0]
    assert f"compile {SAMPLER}.pyx" in changes(BARE)
    with zipfile.ZipFile(tmp_path / "arm.whl", "w") as wheel:
        for name, data in PAYLOAD.sources.items():
            wheel.writestr(name, data)
        for stem in PAYLOAD.stems(False):
            wheel.writestr(stem + ARM, "compiled")
    planned = " ".join(changes(BARE, payload.gather([tmp_path / "arm.whl"])))
    assert "python3-zmq" in planned
    assert not re.search("gcc|compile|numpy", planned)


def test_a_wheel_of_other_sources_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "old.whl", "w") as wheel:
        wheel.writestr(f"{SAMPLER}.pyx", "older")
    with pytest.raises(InputError, match="not built from this joulepace"):
        payload.gather([tmp_path / "old.whl"])


def test_our_own_modules_do_not_go_to_an_older_c_library():
    ours = dataclasses.replace(PAYLOAD, own_modules={"a.so": b"a"}, own_libc="2.36")
    found = [ours.ready_made("a.so", libc) for libc in ("2.9", "2.36", "2.100", "")]
    assert found == [None, b"a", b"a", None]


def test_hosts_compile_as_the_package_does():
    flags = set(payload.COMPILE_ARGS).union(*(each for _, each in payload.C_PARTS.values()))
    # Only the -f options can change a result.
    found = re.findall('"(-f[^"]+)"', (REPOSITORY / "setup.py").read_text())
    assert set(found) == {each for each in flags if each.startswith("-f")}
    folders = {name.rpartition("/")[0] for name in PAYLOAD.sources if name.endswith(".c")}
    assert folders == {folder for folder, _ in payload.C_PARTS.values()}


@pytest.mark.parametrize(("ending", "compiles"), [(".py", False), (".pyx", True)])
def test_an_upgrade_compiles_only_if_it_must(ending, compiles):
    name = next(each for each in PAYLOAD.sources if each.endswith(ending))
    planned = changes(installed(code=installed().code | {name: "older"}))
    assert planned[0].startswith("copy")
    assert (f"compile {SAMPLER}.pyx" in planned) == compiles


def test_only_what_is_lacking_is_done():
    assert changes(installed()) == []
    assert changes(installed(starts_at_boot=False)) == ["start the agent, now and at every boot"]
    assert f"compile {SAMPLER}.pyx" in changes(installed(suffix=ARM.replace("311", "313")))
    # Cut short after the files were written: the agent may still be running on the old ones.
    cut_short = changes(installed(files=wanted_files(PLACE, BARE, None)))
    assert [each.split()[0] for each in cut_short[-2:]] == ["stop", "start"]


def test_files_of_others_are_left_alone():
    theirs = installed(files=installed().files | {layout.COMMAND: "#!/usr/bin/python3"})
    assert changes(theirs) == []
    assert f"remove {layout.COMMAND}" not in plan_uninstall(PLACE, theirs).changes
    assert plan_uninstall(PLACE, BARE).changes == []


@pytest.mark.parametrize(
    ("differences", "message"),
    [
        ({"has_systemd": False}, "give it a `prefix`"),
        ({"missing": tuple(ALL_NEEDS)}, "no apt-get; install python3-click"),
        ({"files": {layout.RECEIPT: '{"format": 2}'}}, "newer joulepace"),
        ({"files": {layout.RECEIPT: '{"form'}}, "receipt.json is damaged"),
        ({"files": {f"{layout.UNITS}/{layout.AGENT_UNIT}": "[Unit]"}}, "not written by deploy"),
    ],
)
def test_hosts_that_are_refused(differences, message):
    with pytest.raises(HostError, match=message):
        changes(dataclasses.replace(BARE, **differences))


@pytest.mark.parametrize(
    ("key", "entry", "verdict"),
    [
        (None, None, True),
        (HostKey("a", "A", "C"), None, True),
        (HostKey("a", "A", "C"), keys.Peer("a", "agent", "A"), False),
        (None, keys.Peer("a", "agent", "A"), "does not have the key"),
        (HostKey("b", "B", "C"), None, "a copy of its card"),
        (HostKey("a", "A", "D"), None, "another controller"),
        (None, keys.Peer("a", "client", "A"), "another name"),
    ],
)
def test_whether_a_host_makes_a_key(key, entry, verdict):
    arguments = ("a", key, keys.Peer("controller", "controller", "C"), [entry] if entry else [])
    if isinstance(verdict, bool):
        assert needs_key(*arguments, is_revoked=False, is_asked=False) is verdict
        return
    with pytest.raises(HostError, match=verdict):
        needs_key(*arguments, is_revoked=False, is_asked=False)


def verify(folder, texts):
    program_or_skip("systemd-analyze", "systemd")
    for name, text in texts.items():
        (folder / name).write_text(text)
    words = ["systemd-analyze", "verify", "--recursive-errors=no", *(folder / n for n in texts)]
    done = subprocess.run(words, capture_output=True, text=True)
    # A key that it does not know is only remarked upon.
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("settings", [{}, {"workers": "all", "root": "/a b/%x", "options": ("'",)}])
def test_the_agents_units_verify(tmp_path, settings):
    place = Layout(Host(name="a", python=sys.executable, **settings), "tcp://[::1]:5570")
    files = wanted_files(place, BARE, None).items()
    texts = {path.rpartition("/")[2]: text for path, text in files if layout.UNITS in path}
    assert len(texts) == 3
    verify(tmp_path, texts)


def test_the_controllers_unit_verifies(tmp_path):
    (tmp_path / "my blog.toml").write_text('state = "kept/state.db"')
    text = run("deploy", "--controller-unit", "my blog.toml", cwd=tmp_path).stdout
    assert f'controller "{tmp_path}/my blog.toml"\n' in text
    assert f"ReadWritePaths={tmp_path}/kept\n" in text
    verify(tmp_path, {"joulepace-controller.service": text})


def test_words_reach_a_unit_as_plain_text():
    words = ["/bin/a", "$HOME", "%n", ";", 'a "b" \\', ""]
    assert units.command_line(words) == r'/bin/a "$$HOME" "%%n" ";" "a \"b\" \\" ""'
    assert units.command_line(["/a\nUser=root"]) == r'"/a\x0aUser=root"'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "host: missing"),
        ('[host]\nname = "a"', r"\[\[host\]\] table"),
        ('[[host]]\nname = "a;b"', "a name of up to"),
        ('[[host]]\nname = "a"\nssh = "-oProxyCommand=id"', "what ssh takes"),
        ('[[host]]\nname = "a"\nssh = "b$(id)"', "what ssh takes"),
        ('[[host]]\nname = "a"\nssh = "root@b:2222"', "ssh://USER@HOST:PORT"),
        ('[[host]]\nname = "a"\n[[host]]\nname = "a"', "appears twice"),
        ('[[host]]\nname = "a"\n[[host]]\nname = "b"\nssh = "a"', "same machine as a"),
        ('[[host]]\nname = "a"\nworkers = true', 'or "all"'),
        ('[[host]]\nname = "a"\nworker = 1', 'did you mean "workers"'),
        ('[[host]]\nname = "a"\nboard = "odroid-xu5"', r"host\[a\].*odroid-xu4"),
        ('[[host]]\nname = "a"\nprefix = "/"', "a full path"),
        ('[[host]]\nname = "a"\nprefix = "/tmp/.."', "a full path"),
        ('[[host]]\nname = "a"\nprefix = "/a"\nworkers = 1', "could read its key"),
        ('[[host]]\nname = "a"\noptions = ["--worker-user=root"]', "deploy sets"),
        ('[[host]]\nname = "a"\noptions = ["a\\nUser=root"]', "printable"),
    ],
)
def test_a_wrong_inventory(tmp_path, text, message):
    (tmp_path / "fleet.toml").write_text(HEAD + text)
    with pytest.raises(InputError, match=f"fleet.toml: .*{message}"):
        load_inventory(tmp_path / "fleet.toml")


def test_no_host_is_touched_without_a_controller(tmp_path, launcher, monkeypatch):
    monkeypatch.setattr(deploy, "ask_status", functools.partial(ask_status, timeout_s=0.1))
    keys.create_controller_key(tmp_path / "keys")
    text = f'controller = "{launcher.address}"\nkeys = "keys"\n[[host]]\nname = "a"\n'
    (tmp_path / "fleet.toml").write_text(f'ssh_config = "missing"\n{text}')
    with pytest.raises(JoulepaceError, match="No host was touched"):
        deploy.command([str(tmp_path / "fleet.toml")])
    (tmp_path / "fleet.toml").write_text(f'{text}options = ["--metre"]')
    with pytest.raises(InputError, match=r"host\[a\].options: No such option"):
        deploy.command([str(tmp_path / "fleet.toml")])


def test_the_manual(tmp_path):
    page = (REPOSITORY / "docs/deploy.md").read_text()
    [inventory] = re.findall("```toml\n(.*?)```", page, re.DOTALL)
    (tmp_path / "fleet.toml").write_text(inventory)
    hosts = load_inventory(tmp_path / "fleet.toml").host
    assert [(each.destination, each.workers) for each in hosts] == [
        ("root@192.168.1.21", "all"),
        ("xu4-2", 0),
    ]
    fields = {field.name for table in (Inventory, Host) for field in dataclasses.fields(table)}
    assert {name for name in fields if not re.search(rf"`\[*{name}\]*`", page)} == set()


def test_a_host_without_workers_needs_neither_numpy_nor_the_workers_modules():
    modules = [stem.replace("/", ".") for stem in PAYLOAD.stems(False)]
    modules += [f"joulepace.cli.{name}" for name in ("main", *COMMANDS)]
    absent = {"numpy", *(stem.replace("/", ".") for stem in PAYLOAD.stems(True))} - set(modules)
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {', '.join(modules)}"
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0

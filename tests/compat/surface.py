"""Records the public surface of whichever joulepace is installed, through its public faces only.

The tests call the same functions on today's code. To record a release, run this from the
repository's root with the Python of that release's environment:

    PYTHONPATH=tests RELEASE/.venv/bin/python -P -m compat.surface > surface.json
"""

import concurrent.futures
import contextlib
import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import tty
import urllib.request
from pathlib import Path

from compat.facts import RELEASE_DATA, json_shape, json_values
from compat.processes import (
    LatencySources,
    daemon,
    free_port,
    json_of,
    output_of,
    wait_for,
    wait_until_listening,
)
from compat.python_api import cluster_api, python_api

from support.sysfs import Tree

INPUTS = RELEASE_DATA / "inputs"
SMALL_QTM = ("--particles", 101, "--steps", 20, "--trajectory-every", 10, "--schedule", "gss")


def command_line(folder):
    """Describe every command, with its options and arguments."""
    script = Path(__file__).with_name("command_line.py")
    return set(json.loads(subprocess.check_output([sys.executable, "-P", script], cwd=folder)))


def input_files(folder):
    """Describe what is made of configurations, board files and inventories with every key."""
    shutil.copytree(INPUTS, folder, dirs_exist_ok=True)
    output_of(folder, "keys", "init", "keys")
    Tree(folder / "board")
    facts = set()
    for name in ("controller-full.toml", "controller-defaults.toml"):
        facts |= json_values(name, json_of(folder, "controller", name, "--check"), folder)
    for name in ("board-full.toml", "board-metered.toml"):
        found = json_of(folder, "doctor", "--root", "board", "--board", name, "--state-dir", "s")
        facts |= json_shape("doctor", found)
        # The wording of a problem is free to change.
        del found["problems"]
        facts |= json_values(name, found, folder)
    hosts = json_of(folder, "deploy", "inventory.toml", "--dry-run", status=1)
    return facts | json_shape("deploy", hosts)


def _console_report(folder):
    board, port = os.openpty()
    tty.setraw(port)
    done = threading.Event()

    def prompt():
        while not done.wait(0.1):
            os.write(board, b"login:\n")

    speaker = threading.Thread(target=prompt)
    try:
        speaker.start()
        return json_of(folder, "firmware", "console", os.ttyname(port), "--until", "login:")
    finally:
        done.set()
        speaker.join()
        os.close(board)
        os.close(port)


def _short_reports(folder):
    Tree(folder / "board")
    (folder / "config.ini").write_text('[generic]\nddr_freq=825\noverlays="spi0"\n')
    output_of(folder, "keys", "init", "keys")
    output_of(folder, "keys", "add", "keys", "xu4-1")
    commands = {
        "chunks": ("gss", "-n", 100, "-p", 4),
        "firmware config": ("config.ini", "--add-overlay", "ina231"),
        "firmware overlay": (),
        "keys list": ("keys",),
        "qtm": (*SMALL_QTM, "--workers", 2),
        "restore": ("--root", "board", "--state-dir", "state"),
        "simulate": ("--intervals", 4, "--seeds", 2, "--policy", "performance,model,oracle"),
        "testbed": ("--seconds", 3, "--nodes", 1, "--policy", "performance"),
    }
    reports = {name: json_of(folder, *name.split(), *words) for name, words in commands.items()}
    (folder / "qtm.json").write_text(json.dumps(reports["qtm"]))
    reports["report"] = json_of(folder, "report", "qtm.json", "-o", "report.html")
    measured = output_of(folder, "measure", "--root", "board", "--json", "--", "sleep", 0.2)
    reports["measure"] = json.loads(measured)
    reports["firmware console"] = _console_report(folder)
    return reports


def command_output(folder):
    """Describe the `--json` output of the commands that need no running controller."""
    # The demo mostly waits, so the other commands run meanwhile.
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        demo = executor.submit(json_of, folder, "demo")
        reports = _short_reports(folder)
        reports["demo"] = demo.result()
    return {fact for name, report in reports.items() for fact in json_shape(name, report)}


def _get(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=30) as answer:
        return answer.read().decode()


def _metrics(text):
    for name, kind in re.findall(r"^# TYPE (\S+) (\w+)", text, re.MULTILINE):
        yield f"metric {name} is a {kind}"
    for name, label_text in re.findall(r"^(\w+)(?:\{(.*)\})? ", text, re.MULTILINE):
        labels = dict(re.findall(r'(\w+)="(.*?)"', label_text))
        yield f"metric {name} has the labels {sorted(labels)}"
        for label in labels.keys() & {"basis", "mode", "reason", "state", "target"}:
            yield f"metric {name} has {label}={labels[label]}"


def _is_settled(status):
    """Tell whether every part of the status has had a reading."""
    return (
        len(status["nodes"]) == 2
        and all(node["leased"] and node["energy_j"] for node in status["nodes"])
        and all(node["throttled"] is not None for node in status["nodes"])
        and all(service["qsr"] and service["learned"] for service in status["services"])
        and all(service["intervals"] >= 5 for service in status["services"])
    )


@contextlib.contextmanager
def _controller(folder, address, top_keys="", service_keys=""):
    """Run a controller with a Q-learner behind nginx and `model` behind Prometheus."""
    with contextlib.closing(LatencySources()) as sources:
        text = f'listen = "{address}"\n{top_keys}\n'
        for name, policy, source in (
            ("blog", "aes", sources.nginx_table()),
            ("api", "model", sources.prometheus_table()),
        ):
            text += f'[[service]]\nname = "{name}"\npolicy = "{policy}"\nnodes = ["{name}-1"]\n'
            text += f"target_ms = 500\n{service_keys}\n{source}"
        (folder / "controller.toml").write_text(text)
        with daemon(folder, "controller", "controller.toml"):
            wait_until_listening(address)
            yield sources


@contextlib.contextmanager
def _cluster(folder, address, http_address):
    """Run a controller with a service on each of two mock boards, of which one lends a worker."""
    with contextlib.ExitStack() as stack:
        controller = _controller(folder, address, f'http = "{http_address}"', "interval_s = 0.5")
        sources = stack.enter_context(controller)
        sources.start_nginx_log("blog")
        agent = ("agent", "--controller", address, "--mock", "odroid-xu3")
        workers = ("--workers", 1, "--worker-user", os.geteuid())
        for name, options in (("blog-1", ()), ("api-1", workers)):
            stack.enter_context(
                daemon(folder, *agent, "--name", name, "--state-dir", name, *options)
            )
        yield


def running_controller(folder):
    """Describe the status, the jobs, the metrics and the history's columns."""
    address = f"tcp://127.0.0.1:{free_port()}"
    http_address = f"127.0.0.1:{free_port()}"
    reports = {}

    def ask(*words):
        return json_of(folder, *words, "--controller", address)

    with _cluster(folder, address, http_address):
        wait_for(lambda: ask("status"), _is_settled, "the first intervals")
        job = reports["qtm --submit"] = ask("qtm", "--submit", *SMALL_QTM)
        reports["qtm --collect"] = ask("qtm", "--collect", job["id"])
        reports["status"] = wait_for(lambda: ask("status"), _is_settled, "a full status")
        facts = set(_metrics(_get(f"http://{http_address}/metrics")))
        facts.add(f"/healthz says {_get(f'http://{http_address}/healthz').strip()}")
        reports["qtm --discard"] = ask("qtm", "--discard", job["id"])
        facts |= cluster_api(address, folder)
    columns = output_of(folder, "history", "state.db").splitlines()[0].split(",")
    facts.update(f"history: column {index} is {name}" for index, name in enumerate(columns))
    return facts.union(*(json_shape(name, report) for name, report in reports.items()))


def stored_state(folder):
    """Describe the history, learning and energy that are read from the release's state file."""
    shutil.copy(RELEASE_DATA / "stored/state.db", folder)
    header, *rows = csv.reader(output_of(folder, "history", "state.db").splitlines())
    facts = {f"history: {len(rows)} rows"}
    for index in (0, 1, -1):
        cells = zip(header, rows[index], strict=True)
        facts.update(f"history: row {index} has {column} = {cell}" for column, cell in cells)

    address = f"tcp://127.0.0.1:{free_port()}"
    # Without agents, the frequencies that a Q-table belongs to must be stated.
    with _controller(folder, address, service_keys=f"freqs_mhz = {list(range(600, 2001, 200))}"):
        status = json_of(folder, "status", "--controller", address)
    for service in status["services"]:
        known = {key: service[key] for key in ("intervals", "qsr", "learned")}
        facts |= json_values(service["name"], known, folder)
    for node in status["nodes"]:
        facts |= json_values(node["name"], {"energy_j": node["energy_j"]}, folder)
    return facts


PARTS = (command_line, python_api, input_files, command_output, running_controller, stored_state)


def main():
    surface = {}
    for part in PARTS:
        with tempfile.TemporaryDirectory() as folder:
            # A job needs the user's key, which must not land in the developer's home.
            os.environ["XDG_STATE_HOME"] = folder
            surface[part.__name__] = sorted(part(Path(folder)))
    print(json.dumps(surface, indent=0))


if __name__ == "__main__":
    main()

"""Compares this checkout with an earlier commit: the time of a clean build, and of a loop's call.

Each is built into a wheel from a fresh copy, and installed with the same libraries. The two then
take turns, each in a process of its own.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rounds import interleaved, show

HERE = Path(__file__).parent
REPOSITORY = HERE.parent.parent
CURRENT = "this checkout"

# This runs under each version, so it uses only the public interface.
CONTENDER = """
import sys
from joulepace import Pool
import bodies
from bodies import N, X
from rounds import seconds_per_call
pool = eval(sys.argv[1])
loop = pool.loop(getattr(bodies, sys.argv[3]), schedule=sys.argv[2])
for _ in sys.stdin:
    print(seconds_per_call(lambda: loop(N, X)), flush=True)
"""
CALLS = [
    ("Pool(2)", "static", "empty"),
    ("Pool(2)", "fac2", "empty"),
    ("Pool(2)", "auto", "empty"),
    ("Pool(2, isolate=True)", "static", "empty"),
    ("Pool(1)", "auto", "empty"),
    ("Pool(2)", "static", "ten_ms"),
]


def copy_sources(commit: str | None, folder: Path) -> None:
    """Copy the files of a commit, or for None those that git tracks in the checkout."""
    folder.mkdir()
    if commit:
        archive = subprocess.check_output(["git", "archive", commit], cwd=REPOSITORY)
    else:
        files = subprocess.check_output(["git", "ls-files", "-z"], cwd=REPOSITORY)
        archive = subprocess.check_output(
            ["tar", "-c", "--null", "-T-"], input=files, cwd=REPOSITORY
        )
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)


def build_s(commit: str | None, folder: Path) -> float:
    """Build a wheel from nothing, unpack it into `folder`, and return the seconds of the build."""
    with tempfile.TemporaryDirectory() as scratch:
        sources = Path(scratch, "sources")
        copy_sources(commit, sources)
        command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", scratch]
        started_s = time.perf_counter()
        subprocess.run(command, cwd=sources, capture_output=True, check=True)
        seconds = time.perf_counter() - started_s
        shutil.rmtree(folder, ignore_errors=True)
        shutil.unpack_archive(next(Path(scratch).glob("*.whl")), folder, "zip")
    return seconds


@contextlib.contextmanager
def contender(package: Path, *call: str) -> Iterator[Callable[[], float]]:
    """Start a pool of the version in `package`, and give a function that times one turn of it."""
    env = {**os.environ, "PYTHONPATH": f"{package}{os.pathsep}{HERE}"}
    command = [sys.executable, "-P", "-c", CONTENDER, *call]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True) as process:

        def turn() -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield turn


def compare_calls(packages: dict[str, Path], base: str, starts: int) -> None:
    """Time each kind of call. Pools are started several times, since each start has its luck."""
    for pool, schedule, body in CALLS:
        seconds: dict[str, list[float]] = {name: [] for name in packages}
        for _ in range(starts):
            with contextlib.ExitStack() as stack:
                turns = {
                    name: stack.enter_context(contender(package, pool, schedule, body))
                    for name, package in packages.items()
                }
                for name, times_s in interleaved(turns).items():
                    seconds[name] += times_s
        show(f"`{pool}`, `{body}` under `{schedule}`", seconds, base)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--builds", type=int, default=3, help="builds of each version")
    parser.add_argument("--starts", type=int, default=5, help="starts of each pool")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        commits = {options.commit: options.commit, CURRENT: None}
        packages = {name: Path(folder, str(index)) for index, name in enumerate(commits)}
        print("| Clean build | " + " | ".join(f"{name}, s" for name in commits) + " | Ratio |")
        print("|---|---|---|---|")
        for number in range(1, options.builds + 1):
            old_s, new_s = (build_s(commits[name], packages[name]) for name in commits)
            print(f"| {number} | {old_s:.1f} | {new_s:.1f} | {new_s / old_s:.2f} |", flush=True)
        compare_calls(packages, options.commit, options.starts)


if __name__ == "__main__":
    main()

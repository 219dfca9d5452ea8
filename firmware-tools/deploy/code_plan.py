"""Plans how a host gets its packages and our code. It does no I/O."""

from collections.abc import Iterable

from joulepace.firmware_tools.deploy import paths as layout
from joulepace.firmware_tools.deploy.paths import Layout
from joulepace.firmware_tools.deploy.payload import (
    C_PARTS,
    COMPILE_ARGS,
    COMPILED_SOURCES,
    CodeBundle,
)
from joulepace.firmware_tools.deploy.ssh import HostError
from joulepace.firmware_tools.deploy.start import COMMANDS
from joulepace.firmware_tools.deploy.steps import Facts, Step, remove, run

# Each need, as `remote.py` looks for it, with the Debian package that meets it.
AGENT_NEEDS = {
    f"module:{name}": f"python3-{name}" for name in ("click", "msgpack", "serial", "zmq")
}
WORKER_NEEDS = {"module:numpy": "python3-numpy"}
COMPILER_NEEDS = {
    "program:gcc": "gcc",
    "header:Python.h": "python3-dev",
    "module:cython": "cython3",
}
APT = "program:apt-get"
ALL_NEEDS = [*AGENT_NEEDS, *WORKER_NEEDS, *COMPILER_NEEDS, APT]

_IMPORT = "import sys; sys.path.insert(0, sys.argv[1]); list(map(__import__, sys.argv[2:]))"


class CodePlan:
    def __init__(self, place: Layout, payload: CodeBundle, facts: Facts) -> None:
        self._place, self._payload, self._facts = place, payload, facts
        self._stems = payload.stems(bool(place.host.workers))
        self._next = place.at(layout.NEXT_CODE)
        digests = payload.digests
        sources = {name: each for name, each in facts.code.items() if not name.endswith(".so")}
        absent = [stem for stem in self._stems if stem + facts.suffix not in facts.code]
        self.is_current = sources == digests and not absent
        self._ready = {
            stem + facts.suffix: data
            for stem in self._stems
            if (data := payload.ready_made(stem + facts.suffix, facts.libc))
        }
        unmade = [stem for stem in self._stems if stem + facts.suffix not in self._ready]
        # Compiling takes a board minutes, and most upgrades change Python files only.
        same = all(sources.get(n) == d for n, d in digests.items() if n.endswith(COMPILED_SOURCES))
        self._kept = [stem for stem in unmade if same and stem not in absent]
        self._compiled = [stem for stem in unmade if stem not in self._kept]

    def packages(self) -> list[Step]:
        needs = AGENT_NEEDS | (WORKER_NEEDS if self._place.host.workers else {})
        needs |= COMPILER_NEEDS if self._compiled else {}
        packages = [package for need, package in needs.items() if need in self._facts.missing]
        if not packages:
            return []
        listed = " ".join(packages)
        if not self._place.is_system or APT in self._facts.missing:
            why = "it has no apt-get" if self._place.is_system else "it has a prefix"
            raise HostError(f"deploy installs no packages here, since {why}; install {listed}")
        apt = ("apt-get", "-qq", "-y", "-o", "DPkg::Lock::Timeout=300")
        return [
            # One dead source fails the update, and need not fail the install.
            Step(f"install {listed}", "succeeds", {"words": [*apt, "update"]}),
            run("", *apt, "install", "--no-install-recommends", "--no-remove", *packages),
        ]

    def staging(self) -> list[Step]:
        """Puts the new code beside the old, and tries it. The running agent is not disturbed."""
        if self.is_current:
            return []
        kept = (stem + self._facts.suffix for stem in self._kept)
        unpack = {
            "folder": self._next,
            "archive": self._payload.archive(self._ready),
            "copies": {f"{self._place.at(layout.CODE)}/{n}": f"{self._next}/{n}" for n in kept},
        }
        modules = [stem.replace("/", ".") for stem in self._stems]
        modules += [f"joulepace.cli.{name}" for name in ("main", *COMMANDS)]
        if self._place.host.workers:
            modules += ["joulepace.worker.__main__", "joulepace.qtm.runner"]
        python = self._place.host.interpreter
        return [
            Step(f"copy joulepace {self._payload.version}", "unpack", dict(unpack)),
            *(step for stem in self._compiled for step in self._compile(stem)),
            # This also leaves the byte code, which the agent's user could not write.
            run("check that it loads", python, "-I", "-c", _IMPORT, self._next, *modules),
        ]

    def _compile(self, stem: str) -> Iterable[Step]:
        path = f"{self._next}/{stem}"
        cython = (self._place.host.interpreter, "-I", "-m", "cython", "-3", "-I", self._next)
        gcc = ["gcc", "-shared", "-fPIC", "-fwrapv", "-DNDEBUG", *COMPILE_ARGS]
        if stem in C_PARTS:
            folder, arguments = C_PARTS[stem]
            names = (each for each in sorted(self._payload.sources) if each.startswith(folder))
            gcc += [*arguments, "-I", f"{self._next}/{folder}"]
            gcc += [f"{self._next}/{name}" for name in names if name.endswith(".c")]
        yield run(f"compile {stem}.pyx", *cython, f"{path}.pyx")
        yield run("", *gcc, "-I", self._facts.include, f"{path}.c", "-o", path + self._facts.suffix)
        yield remove("", f"{path}.c")

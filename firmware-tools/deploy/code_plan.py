"""Plans how a host gets its Debian packages and our code. It does no I/O."""

from collections.abc import Iterator

from joulepace.firmware_tools import compilation
from joulepace.firmware_tools.deploy import paths
from joulepace.firmware_tools.deploy.actions import Action, attempt, remove, run
from joulepace.firmware_tools.deploy.code_bundle import (
    BUNDLED_LIBRARIES,
    CodeBundle,
    affects_compilation,
)
from joulepace.firmware_tools.deploy.facts import HostFacts
from joulepace.firmware_tools.deploy.paths import HostLayout
from joulepace.firmware_tools.deploy.ssh import HostError
from joulepace.firmware_tools.deploy.start import COMMANDS

# These map each requirement, as `remote.py` looks for it, to the Debian package that meets it.
AGENT_REQUIREMENTS = {
    f"module:{name}": f"python3-{name}" for name in ("click", "msgpack", "serial", "zmq")
}
WORKER_REQUIREMENTS = {f"module:{name}": f"python3-{name}" for name in ("numpy", "xxhash")}
COMPILER_REQUIREMENTS = {
    "program:gcc": "gcc",
    "header:Python.h": "python3-dev",
    "module:cython": "cython3",
}
APT = "program:apt-get"
ALL_REQUIREMENTS = [*AGENT_REQUIREMENTS, *WORKER_REQUIREMENTS, *COMPILER_REQUIREMENTS, APT]

# The arguments of this program are a folder, and the modules to import from it.
_IMPORT = "import sys; sys.path.insert(0, sys.argv[1]); list(map(__import__, sys.argv[2:]))"


class CodePlan:
    """Works out which code one host lacks, and where each of its compiled modules comes from.

    A module is sent prebuilt if one fits. Otherwise the host keeps the one that it has, if that is
    still valid, and as a last resort it compiles the module.
    """

    def __init__(self, layout: HostLayout, bundle: CodeBundle, facts: HostFacts) -> None:
        self._layout = layout
        self._bundle = bundle
        self._facts = facts
        self._next_folder = layout.resolve(paths.NEXT_CODE)
        self._modules = bundle.compiled_modules(has_workers=bool(layout.host.workers))
        self._prebuilt_files: dict[str, bytes] = {}
        self._kept_files: list[str] = []
        self._modules_to_compile: list[str] = []

        digests = bundle.digests
        installed = {name: sha for name, sha in facts.code.items() if not name.endswith(".so")}
        has_modules = all(module + facts.extension_suffix in facts.code for module in self._modules)
        self.is_current = installed == digests and has_modules
        # Compiling takes a board minutes, and most upgrades change only Python files.
        may_keep = all(
            installed.get(name) == sha for name, sha in digests.items() if affects_compilation(name)
        )
        for module in self._modules:
            name = module + facts.extension_suffix
            prebuilt = bundle.find_prebuilt(name, facts.libc)
            if prebuilt:
                self._prebuilt_files[name] = prebuilt
            elif may_keep and name in facts.code:
                self._kept_files.append(name)
            else:
                self._modules_to_compile.append(module)

    def install_packages(self) -> list[Action]:
        """Return the actions that install the Debian packages that the host lacks."""
        requirements = dict(AGENT_REQUIREMENTS)
        if self._layout.host.workers:
            requirements |= WORKER_REQUIREMENTS
        if self._modules_to_compile:
            requirements |= COMPILER_REQUIREMENTS
        packages = [
            package for name, package in requirements.items() if name in self._facts.missing
        ]
        if not packages:
            return []
        listed = " ".join(packages)
        if not self._layout.is_system or APT in self._facts.missing:
            reason = "it has no apt-get" if self._layout.is_system else "it has a prefix"
            raise HostError(f"deploy installs no packages here, since {reason}; install {listed}")
        apt = ("apt-get", "-qq", "-y", "-o", "DPkg::Lock::Timeout=300")
        return [
            # One dead package source fails the update, and need not fail the install.
            attempt(f"install {listed}", *apt, "update"),
            run("", *apt, "install", "--no-install-recommends", "--no-remove", *packages),
        ]

    def stage_code(self) -> list[Action]:
        """Return the actions that put the new code beside the old, and check that it loads.

        They do not disturb a running agent.
        """
        if self.is_current:
            return []
        folder = self._next_folder
        current = self._layout.resolve(paths.CODE)
        unpack = {
            "folder": folder,
            "archive": self._bundle.archive(self._prebuilt_files),
            "copies": {f"{current}/{name}": f"{folder}/{name}" for name in self._kept_files},
        }
        imports = [module.replace("/", ".") for module in self._modules]
        imports += [f"joulepace.cli.{name}" for name in ("main", *COMMANDS)]
        imports += BUNDLED_LIBRARIES
        if self._layout.host.workers:
            imports += ["joulepace.worker.__main__", "joulepace.qtm.runner"]
        python = self._layout.host.interpreter
        return [
            Action(f"copy joulepace {self._bundle.version}", "unpack", unpack),
            *(action for module in self._modules_to_compile for action in self._compile(module)),
            # This also leaves the byte code, which the agent's user could not write.
            run("check that it loads", python, "-I", "-c", _IMPORT, folder, *imports),
        ]

    def _compile(self, module: str) -> Iterator[Action]:
        folder = self._next_folder
        path = f"{folder}/{module}"
        cython = [self._layout.host.interpreter, "-I", "-m", "cython", "-I", folder]
        for name, value in compilation.CYTHON_DIRECTIVES.items():
            cython += ["-X", f"{name}={value}"]
        gcc = ["gcc", "-shared", "-fPIC", *compilation.c_flags(module), "-I", self._facts.include]
        if module in compilation.C_FOLDERS:
            c_folder = compilation.C_FOLDERS[module]
            gcc += ["-I", f"{folder}/{c_folder}"]
            gcc += [
                f"{folder}/{name}"
                for name in sorted(self._bundle.sources)
                if name.startswith(c_folder) and name.endswith(".c")
            ]
        yield run(f"compile {module}.pyx", *cython, f"{path}.pyx")
        yield run("", *gcc, f"{path}.c", "-o", path + self._facts.extension_suffix)
        yield remove("", f"{path}.c")

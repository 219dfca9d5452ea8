"""The shape of the package: what imports what, and what is public."""

import ast
import importlib
import importlib.machinery
import re
import subprocess
import sys
from pathlib import Path

import pytest

import joulepace

PACKAGE = Path(joulepace.__file__).parent
MAY_IMPORT = {
    "hal": set(),
    "wire": set(),
    "board_configs": {"hal", "wire"},
    "firmware_tools": {"hal", "wire", "board_configs"},
    "agent": {"hal", "wire", "board_configs"},
    "controller": {"wire", "agent"},
    "qtm": {"wire"},
    "sim": {"hal", "wire", "board_configs", "controller"},
    "cli": {"hal", "wire", "board_configs", "firmware_tools", "agent", "controller", "qtm", "sim"},
}


def imported_by(part):
    names = set()
    for path in (PACKAGE / part).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    for path in (PACKAGE / part).rglob("*.pyx"):
        names |= set(re.findall(r"^(?:from|import) (joulepace\S*)", path.read_text(), re.MULTILINE))
    return {name for name in names if name.split(".")[0] == "joulepace"}


def test_every_part_has_a_rule():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(MAY_IMPORT)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    # A bare `import joulepace` gives the public interface, which only qtm is built on.
    allowed = MAY_IMPORT[part] | {part} | ({""} if part == "qtm" else set())
    assert {[*name.split("."), ""][1] for name in imported_by(part)} <= allowed


def test_qtm_takes_only_file_handling_from_outside_the_public_interface():
    private = {".".join(name.split(".")[:3]) for name in imported_by("qtm") if ".wire." in name}
    assert private == {"joulepace.common.files", "joulepace.common.schema"}


def test_compiled_modules_load_and_have_stubs():
    sources = [path for part in MAY_IMPORT for path in (PACKAGE / part).rglob("*.pyx")]
    assert sources
    for path in sources:
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        loader = importlib.import_module(name).__loader__
        assert isinstance(loader, importlib.machinery.ExtensionFileLoader)
        assert path.with_suffix(".pyi").exists()


def test_the_public_interface():
    assert dir(joulepace) == [
        "InputError",
        "JoulepaceError",
        "Pool",
        "Selector",
        "Technique",
        "WorkerError",
        "measure",
        "qtm",
    ]
    assert all(getattr(joulepace, name) for name in dir(joulepace))
    assert joulepace.qtm.__all__ == ["run"]
    assert not hasattr(joulepace, "Dispatcher")


def test_importing_the_package_loads_nothing_else():
    code = (
        "import sys, joulepace; print(*(m for m in sys.modules if 'joulepace' in m or m == 'zmq'))"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "joulepace\n"


def test_a_board_with_only_what_its_agent_needs_has_help_and_says_what_it_lacks():
    def without_numpy(*words):
        code = "import sys; sys.modules['numpy'] = None; import joulepace.cli.main as m; m.main()"
        command = [sys.executable, "-P", "-c", code, *words]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    listed = without_numpy("--help")
    assert listed.returncode == 0
    assert re.search(r"doctor +Show what this machine offers", listed.stdout)
    assert re.search(r"qtm +Not on this machine, which lacks numpy", listed.stdout)
    refused = without_numpy("qtm", "--steps", "3")
    assert refused.returncode == 1
    assert "qtm needs the Python module numpy" in refused.stderr

"""Finds what each module of the package imports, in Python, in Cython, and by a string."""

import ast
import re
from pathlib import Path

import joulepace

PACKAGE = Path(joulepace.__file__).parent
SUFFIXES = (".py", ".pyx", ".pxd")

_CYTHON_IMPORT = re.compile(r"^\s*(?:from (\S+) c?import ([\w, ]*)|c?import (\S+))", re.MULTILINE)
# This matches what `python -m`, `importlib` and `pkgutil.resolve_name` take.
_DOTTED_NAME = re.compile(r"joulepace(?:\.\w+)+(?=$|:\w+$|\.$)")


def source_files():
    """Return each source file with the name of its module, which leaves out `joulepace.`."""
    folders = [PACKAGE, *(path for path in PACKAGE.iterdir() if path.is_symlink())]
    paths = {path for folder in folders for path in folder.rglob("*") if path.suffix in SUFFIXES}
    return {path: ".".join(path.relative_to(PACKAGE).with_suffix("").parts) for path in paths}


def names_imported(source, is_cython=False):
    """Return the dotted names within joulepace that a source text imports or spells out."""
    if is_cython:
        names = set(re.findall(r'"(joulepace[\w.]+)"', source))
        for module, members, plain in _CYTHON_IMPORT.findall(source):
            names |= {
                plain or f"{module}.{member.split(' as ')[0].strip()}"
                for member in members.split(",")
            }
    else:
        names = {name for node in ast.walk(ast.parse(source)) for name in _names_in(node)}
    return {name for name in names if name.split(".")[0] == "joulepace"}


def _names_in(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0, "relative imports are not followed"
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return [match[0]] if (match := _DOTTED_NAME.match(node.value)) else []
    return []


def package_of(name):
    """Return the innermost package in a dotted name, without `joulepace.`, or "" for the top."""
    parts = name.removeprefix("joulepace").strip(".").split(".")
    while parts and not PACKAGE.joinpath(*parts, "__init__.py").exists():
        parts.pop()
    return ".".join(parts)


def imports_by_package():
    """Return, for each package, the other packages that it imports, with a module that does so."""
    graph = {}
    for path, module in sorted(source_files().items()):
        package = package_of(module)
        imported = graph.setdefault(package, {})
        for name in names_imported(path.read_text(), is_cython=path.suffix != ".py"):
            if package_of(name) != package:
                imported.setdefault(package_of(name), module)
    return graph

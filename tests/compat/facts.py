"""Describes a part of the public surface as a set of facts, each one line of text.

A later release is compatible if it yields every fact that the recorded release did. It may yield
more.
"""

import json
from pathlib import Path

from support import DATA

RELEASE = "b3c266a"
RELEASE_DATA = DATA / f"release_{RELEASE}"
SURFACE_FILE = RELEASE_DATA / "surface.json"

# The keys of these objects are data, such as the names of techniques, and differ from run to run.
_MAPS = ("techniques", "techniques[]")


def recorded(part):
    """Return the facts that the release yielded for one part of the surface."""
    return set(json.loads(SURFACE_FILE.read_text())[part])


def _leaves(value, path):
    yield path, value
    if isinstance(value, dict):
        is_map = path.rpartition(".")[2] in _MAPS
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{'*' if is_map else key}")
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, f"{path}[]")


def json_shape(label, document):
    """Describe the nested keys of a JSON document, and the type of each value that is not null."""
    types = {
        bool: ["a boolean"],
        int: ["a number", "a whole number"],
        float: ["a number"],
        str: ["a string"],
        list: ["a list"],
        dict: ["an object"],
        type(None): [],
    }
    facts = set()
    fractional = set()
    for path, value in _leaves(document, ""):
        # Whether there is any problem to report depends on the machine.
        is_problem = path.endswith("problems[]") and isinstance(value, str)
        if path and not is_problem:
            facts.add(f"{label}: {path} exists")
            facts.update(f"{label}: {path} is {name}" for name in types[type(value)])
        if isinstance(value, float):
            fractional.add(f"{label}: {path} is a whole number")
    # A sum of no times is the integer 0, so a key is whole only if all of its values are.
    return facts - fractional


def _as_text(value, folder):
    # A mean of equal readings differs in its last bit with the number of readings.
    rounded = round(value, 12) if isinstance(value, float) else value
    return json.dumps(rounded).replace(str(folder), "FOLDER")


def json_values(label, document, folder: Path):
    """Describe every value of a JSON document, with the scratch `folder` left out of paths."""
    return {
        f"{label}: {path} = {_as_text(value, folder)}"
        for path, value in _leaves(document, "")
        if not isinstance(value, dict | list)
    }

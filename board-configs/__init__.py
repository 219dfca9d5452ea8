"""The board files: one TOML file for each kind of board, with the keys of `hal.spec.BoardSpec`."""

from pathlib import Path
from typing import Annotated

from joulepace.hal.spec import BoardSpec
from joulepace.wire.files import load_toml
from joulepace.wire.schema import OneOf, check

_FOLDER = Path(__file__).parent


def names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _FOLDER.glob("*.toml")))


def load(name: str) -> BoardSpec:
    name = check("board", Annotated[str, OneOf(names())], name)
    return load_toml(_FOLDER / f"{name}.toml", BoardSpec)

"""The board files: one TOML file for each kind of board, with the keys of `hal.spec.BoardSpec`."""

import dataclasses
import functools
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from joulepace.board_configs.checks import check_board, check_meters
from joulepace.common.errors import InputError
from joulepace.common.files import blaming, named_path, read_toml
from joulepace.common.schema import FieldError, as_text, parse, suggest
from joulepace.hal import linux
from joulepace.hal.spec import SELF, BoardSpec, MeterSpec

_FOLDER = Path(__file__).parent
# What a board is recognised by is its own.
_NOT_INHERITED = {"compatible", "cpu_vendors"}


class Choice(NamedTuple):
    # The board file's name or path. None without one.
    board: str | None
    spec: BoardSpec


@functools.cache
def names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _FOLDER.glob("*.toml")))


def is_path(board: str) -> bool:
    return "/" in board or board.lower().endswith(".toml")


def load(board: str) -> BoardSpec:
    """By a bundled file's name, or else the path of the user's own."""
    if board.lower() in names():
        return _bundled(board.lower())
    if is_path(board) or os.path.isfile(board):  # noqa: PTH113, which raises for a long name
        return _load(named_path(board))
    raise InputError(f"{_unknown(board)}, or the path of a board file")


def load_mock(board: str) -> BoardSpec:
    spec = load(board)
    if not (spec.cluster and all(each.model for each in spec.cluster)):
        raise InputError(f"--mock: {board} has no power model to mock; try odroid-xu3")
    return dataclasses.replace(spec, meter=(), metered_by=None)


def choose(
    root: Path,
    board: str | None = None,
    meters: Sequence[MeterSpec] = (),
    metered_by: str | None = None,
    node: str | None = None,
) -> Choice:
    """The file that was named or else fits, with the command line's additions.

    `node` is this machine's name, which is by default its host name.
    """
    node = node or socket.gethostname()
    board = board or linux.identify(root, {name: _bundled(name) for name in names()})
    spec = load(board) if board else BoardSpec()

    def own(name: str | None) -> str | None:
        return SELF if name == node else name

    all_meters = [
        dataclasses.replace(each, ch0=own(each.ch0), ch1=own(each.ch1))
        for each in meters or spec.meter
    ]
    host = own(metered_by or spec.metered_by)
    # So that one file can serve a meter's host and the boards that it feeds.
    if host == SELF:
        host = None
    spec = dataclasses.replace(spec, meter=tuple(all_meters), metered_by=host)
    check_meters(spec)
    return Choice(board, spec)


@functools.cache
def _bundled(name: str) -> BoardSpec:
    return _load(_FOLDER / f"{name}.toml")


def _load(path: Path) -> BoardSpec:
    given = read_toml(path)
    with blaming(path):
        spec = parse(BoardSpec, given)
        spec = dataclasses.replace(spec, name=as_text(spec.name))
        if not given:
            raise FieldError('empty; it must have a key or more, such as extends = "odroid-xu4"')
        if spec.extends is not None:
            if spec.extends.lower() not in names():
                raise FieldError(_unknown(spec.extends), "extends")
            changes = {key: getattr(spec, key) for key in given.keys() | _NOT_INHERITED}
            spec = dataclasses.replace(_bundled(spec.extends.lower()), **changes)
        check_board(spec)
    return spec


def _unknown(board: str) -> str:
    hint = suggest(board, names())
    return f"no board is named {board!r}{hint}; it must be one of {', '.join(names())}"

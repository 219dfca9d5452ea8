"""Describes this machine to a local pool, without loading the code that sets frequencies."""

from pathlib import Path
from typing import NamedTuple

from joulepace import board_configs
from joulepace.agent.state_dir import is_real
from joulepace.agent.topology import describe_hardware
from joulepace.common.schema import as_text
from joulepace.hal import linux
from joulepace.hal.board import Board
from joulepace.wire.node_info import LentNode
from joulepace.worker.affinity import Affinity

# The name of a local pool's only node.
NODE_NAME = "localhost"
# The largest message between a local pool and its local agent.
PACKET_BYTES = 1 << 17


class Machine(NamedTuple):
    """This machine's hardware, its description for a pool, and the CPUs of each worker."""

    board: Board
    node: LentNode
    affinities: list[Affinity]


def inspect_machine(root: Path, workers: int) -> Machine:
    """Detect the board and assign CPUs to `workers` workers, without changing any setting."""
    spec = board_configs.choose(root).spec
    board = linux.open_board(root, spec)
    hardware, affinities = describe_hardware(board, spec, workers, is_real(root))
    is_readable = not board.denied and any(rail.counted for rail in board.rails)
    basis = board.basis if is_readable else None
    refusal = as_text(board.frequency_problems[0]) if board.frequency_problems else None
    return Machine(board, LentNode(NODE_NAME, board.name, basis, hardware, refusal), affinities)

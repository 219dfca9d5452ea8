"""Shares a few numbers for each node among the processes of the controller's benchmark."""

import mmap
from pathlib import Path

NODES_PER_SERVICE = 100
COLUMNS = (
    # The balancer writes the requests a second, and the agent how long each takes.
    *("rps", "latency_s"),
    # The agent writes the rest.
    *("reports", "orders", "rules", "lapses", "rejoins", "longest_gap_s", "leased_s", "limit_w"),
)


def service_name(service: int) -> str:
    return f"s{service}"


def node_name(node: int) -> str:
    service, number = divmod(node, NODES_PER_SERVICE)
    return f"{service_name(service)}-{number}"


class Scoreboard:
    """Each of the `COLUMNS` is an attribute, which holds a float for each node."""

    def __init__(self, folder: Path, nodes: int) -> None:
        with (folder / "scoreboard").open("a+b") as file:
            file.truncate(8 * nodes * len(COLUMNS))
            numbers = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        for index, name in enumerate(COLUMNS):
            setattr(self, name, numbers[index * nodes : (index + 1) * nodes])

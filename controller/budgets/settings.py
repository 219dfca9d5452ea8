"""Defines a `[[budget]]` table."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from joulepace.common.files import FilePath
from joulepace.common.node_patterns import NodePatterns
from joulepace.common.schema import Name, Rule

MAX_W = 1e9


@dataclass(frozen=True)
class BudgetSettings:
    """A budget limits the sum of some nodes' readings."""

    name: Name
    nodes: NodePatterns
    max_w: Annotated[float, Rule("a number of watts above 0", lambda watts: 0 < watts <= MAX_W)]
    # This file holds one number, which lowers `max_w`.
    max_w_file: FilePath | None = None

    def with_paths_from(self, folder: Path) -> Self:
        """Return the settings with a relative path made to start at `folder`."""
        if self.max_w_file is None:
            return self
        return dataclasses.replace(self, max_w_file=str(folder / self.max_w_file))

"""Keeps a power limit on disk, so that it outlasts the agent and a reboot, with few writes."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from joulepace.common.files import load_record, save_record, sync_to_disk
from joulepace.common.schema import Name, Share
from joulepace.wire.node_info import Amount

FORMAT = 1
FILE = "limit.json"

# This share of a limit is stored, so that the file holds through the limit's small changes.
STORED_SHARE = 0.95
# The file is raised at most this often, and only for a gain that is more than noise.
RAISE_EVERY_S = 60.0
MIN_RAISE_FACTOR = 1.05
MIN_RAISE_SPEED_SHARE = 0.075


@dataclass(frozen=True)
class StoredLimit:
    """The contents of the file in the state folder."""

    budget: Name
    max_w: Amount
    safe_speed_share: Share
    # Whether the limit is on a meter elsewhere, for which the board's sensors cannot stand in.
    is_metered: bool = False


# This stands in for a file that cannot be read.
STRICTEST = StoredLimit("unknown", 0.0, 0.0)


def next_to_store(
    stored: StoredLimit | None, current: StoredLimit, age_s: float
) -> StoredLimit | None:
    """Return what must replace a record of that age, or None while it will do."""
    wanted = dataclasses.replace(current, max_w=STORED_SHARE * current.max_w)
    if stored is None or (stored.budget, stored.is_metered) != (wanted.budget, wanted.is_metered):
        return wanted
    may_raise = age_s >= RAISE_EVERY_S
    if current.max_w < stored.max_w or current.safe_speed_share < stored.safe_speed_share:
        if may_raise:
            return wanted
        return dataclasses.replace(
            wanted,
            max_w=min(wanted.max_w, stored.max_w),
            safe_speed_share=min(wanted.safe_speed_share, stored.safe_speed_share),
        )
    has_risen = (
        wanted.max_w > MIN_RAISE_FACTOR * stored.max_w
        or wanted.safe_speed_share > stored.safe_speed_share + MIN_RAISE_SPEED_SHARE
    )
    return wanted if may_raise and has_risen else None


class LimitFile:
    """The limit stands for as long as this file exists, so that removing it lifts the limit."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / FILE

    def is_gone(self) -> bool:
        """Return whether the file is known not to exist. A failing disk must lift no limit."""
        try:
            self.path.lstat()
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)
        return False

    def load(self) -> StoredLimit | None:
        """Return the limit if there is one, or raise `InputError` if it cannot be read."""
        return None if self.is_gone() else load_record(self.path, StoredLimit, FORMAT)

    def store(self, limit: StoredLimit) -> None:
        """Write the file, or raise `OSError`."""
        save_record(self.path, limit, FORMAT)

    def remove(self) -> None:
        """Remove the file for good, or raise `OSError`."""
        if not self.is_gone():
            self.path.unlink(missing_ok=True)
            sync_to_disk(self.path.parent)


def describe(file: LimitFile, limit: StoredLimit) -> str:
    """Name a limit for the user."""
    if limit is STRICTEST:
        return f"the power limit in {file.path}, which cannot be read"
    return (
        f"a power limit of about {limit.max_w / STORED_SHARE:.3g} W, for the budget {limit.budget}"
    )

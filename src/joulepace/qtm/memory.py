"""Refuses a run that cannot fit, which the kernel would otherwise kill without a word."""

import os

import joulepace


def require_memory(what: str, needed_bytes: int, advice: str) -> None:
    if needed_bytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise joulepace.InputError(
            f"{what} would need {needed_bytes / 1e9:.0f} GB, which is more memory than this "
            f"machine has; {advice}"
        )

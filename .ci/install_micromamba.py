"""Installs micromamba from conda-forge into the folder that is named, with py-rattler."""

import asyncio
import sys

import rattler


async def install(prefix):
    """Resolve micromamba and its dependencies, and install them under `prefix`."""
    records = await rattler.solve(
        ["conda-forge"], ["micromamba"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1]))

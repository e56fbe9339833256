"""A script that installs conda packages, run as `download.py PREFIX CACHE CHANNEL SPEC...`."""

import os
import sys
from pathlib import Path

NO_BUILD_EXIT_CODE = 3
"""The exit code when the channel has no such packages for this platform."""


async def install_packages(prefix: str, cache: str, channel: str, *specs: str) -> int:
    """Install `specs` from `channel` into `prefix`, and return the exit code."""
    import rattler
    from rattler.exceptions import SolverError

    try:
        records = await rattler.solve(
            [channel],
            specs,
            gateway=rattler.Gateway(cache_dir=Path(cache, "index")),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=Path(cache, "packages"), show_progress=False)
    except SolverError:
        return NO_BUILD_EXIT_CODE
    except Exception as error:  # rattler's errors have no common base class
        print(error, file=sys.stderr, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    import asyncio

    # rattler's threads may still be running, and would crash an interpreter that shuts down under them.
    os._exit(asyncio.run(install_packages(*sys.argv[1:])))

"""The dbscan-db command, a thin layer over the library. Each other module registers its own commands."""

import gc
import io
import os
import pkgutil
import sys
from importlib import import_module

import click

from dbscan_db.cli.shell import app


def load_commands() -> click.Group:
    """Import every command module, and return the root command group."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return app


def main() -> None:
    """Run the command line in `sys.argv`."""
    # Imports make some 300,000 objects that stay alive; scanning them takes a fifth of a short command.
    gc.set_threshold(200_000)
    # NumPy would start a thread for each core, for matrix products that no command needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A name that the terminal cannot encode must not abort the command.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # On Windows, click would expand `$`, `%`, `~` and glob patterns in passwords, SQL and file names.
        load_commands()(prog_name="dbscan-db", windows_expand_args=False)
    finally:
        gc.freeze()

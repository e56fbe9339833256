"""The benchmark runner. Each suite is a module of this package with a `run_suite(bench)` function."""

import argparse
import logging
import os
import platform
from contextlib import ExitStack
from importlib import import_module

from benchmarks.harness import create_scratch_database
from dbscan_db.embedded import temporary_server

SUITES = (
    "start",
    "inputs",
    "points",
    "sql",
    "frames",
    "gdbscan",
    "methods",
    "explore",
    "hotspots",
    "report",
    "sweep",
    "incremental",
    "files",
    "qgis",
    "scale",
)


def main() -> None:
    """Run each selected suite in a scratch database, and print its results as a Markdown table."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; all by default")
    parser.add_argument("--db", help="a superuser's URL; by default, a temporary embedded server")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of rows")
    parser.add_argument(
        "--only", default="", help="runs only the parts whose name matches this regular expression"
    )
    arguments = parser.parse_args()
    logging.getLogger("dbscan_db").setLevel(logging.ERROR)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would first compile its Python sources
    with ExitStack() as stack:
        server_url = arguments.db or stack.enter_context(temporary_server()).url
        for suite in arguments.suites or SUITES:
            with create_scratch_database(server_url, arguments.scale, arguments.only) as bench:
                versions = bench.fetch_value(
                    "SELECT current_setting('server_version') || ', PostGIS ' || postgis_lib_version()"
                )
                print(f"\n## {suite}: {os.cpu_count()} cores, {platform.machine()}, PostgreSQL {versions}\n")
                print(
                    "| workload | time | peer | peer's time | ratio | target | notes |\n" + "| --- " * 7 + "|"
                )
                import_module(f"benchmarks.{suite}").run_suite(bench)


if __name__ == "__main__":
    main()

"""The harness that all suites share: a scratch database, timing, and Markdown output."""

import os
import re
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo

import dbscan_db

DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"


@dataclass
class Bench:
    """A suite's database and settings. `scale` multiplies row counts, and the pattern `only` selects parts."""

    url: str
    conn: psycopg.Connection[Any]
    scale: float
    only: str
    repeat_budget_seconds: float = 10
    """The total time within which a measurement is repeated."""

    def is_selected(self, part_name: str) -> bool:
        """Return whether `part_name` matches `only`."""
        return bool(re.search(self.only, part_name))

    def scale_row_count(self, count: int) -> int:
        """Return `count` multiplied by `scale`, and at least 1."""
        return max(int(count * self.scale), 1)

    def execute(self, *statements: str) -> None:
        """Execute `statements` in order, without preparing them."""
        for statement in statements:
            self.conn.execute(statement.encode(), prepare=False)

    def fetch_value(self, query: str) -> Any:
        """Return the first column of the first row of `query`."""
        return self.conn.execute(query.encode()).fetchall()[0][0]

    def run_command(self, *arguments: object) -> int:
        """Run dbscan-db in a subprocess, and return its peak memory in MB."""
        return measure_peak_memory(
            [sys.executable, "-m", "dbscan_db", *map(str, arguments), "--db", self.url]
        )

    def measure_seconds(
        self,
        function: Callable[[], object],
        setup: Callable[[], object] = lambda: None,
        *,
        warm_up: bool = True,
    ) -> float:
        """Return the median time of up to five calls of `function` within the repeat budget.

        `setup` runs before each call and is not timed. With `warm_up`, one extra first call is discarded.
        """
        times: list[float] = []
        while len(times) <= warm_up or (
            len(times) < 5 + warm_up and sum(times[warm_up:]) < self.repeat_budget_seconds - times[-1]
        ):
            setup()
            start = time.perf_counter()
            function()
            times.append(time.perf_counter() - start)
        return statistics.median(times[warm_up:])

    def time_query(self, select: str) -> float:
        """Return the seconds to store the rows of `select` in a new table. Loading has already cached the source table."""
        return self.measure_seconds(
            lambda: self.execute(f"CREATE TABLE o AS {select}"), self._drop_output_table, warm_up=False
        )

    def time_library(self, table: str, **options: object) -> float:
        """Return the seconds of a library call that stores the labels of `table` in a new table."""
        return self.measure_seconds(
            lambda: dbscan_db.cluster(self.url, table, into="o", **options), self._drop_output_table
        )

    def time_command(self, table: str, **options: object) -> tuple[float, int]:
        """Return the seconds and the peak MB of the command that stores the labels of `table` in a new table."""
        peaks, flags = [], self.format_flags(into="o", **options)
        return self.measure_seconds(
            lambda: peaks.append(self.run_command("cluster", table, *flags)), self._drop_output_table
        ), peaks[-1]

    @staticmethod
    def format_flags(**options: object) -> list[str]:
        """Return `options` as command-line flags."""
        return [
            f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}"
            for name, value in options.items()
        ]

    def _drop_output_table(self) -> None:
        self.execute("DROP TABLE IF EXISTS o")

    def print_row(
        self,
        workload: str,
        seconds: float,
        peer_name: str = "",
        peer_seconds: float | None = None,
        target: str = "",
        notes: str = "",
    ) -> None:
        """Print one row of the Markdown table of results."""
        comparison = f"{peer_seconds:.3g} s | {peer_seconds / seconds:.1f}x" if peer_seconds else " | "
        print(
            f"| {workload} | {seconds:.3g} s | {peer_name} | {comparison} | {target} | {notes} |", flush=True
        )


def measure_peak_memory(command: list[str]) -> int:
    """Run `command` and return its peak resident memory in MB. Raise `RuntimeError` if it fails."""
    # A child starts from its parent's peak, so a small intermediate process starts it.
    print_statement = "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    run_statement = "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)"
    process = subprocess.run(
        [
            sys.executable,
            "-S",
            "-c",
            f"import resource, subprocess, sys; {run_statement}; {print_statement}",
            *command,
        ],
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    return int(process.stdout) // (2**20 if sys.platform == "darwin" else 2**10)


@contextmanager
def create_scratch_database(server_url: str, scale: float, only: str) -> Iterator[Bench]:
    """Yield a `Bench` on a new PostGIS database, and drop that database afterward."""
    name = f"dbscan_db_bench_{os.getpid()}_{secrets.token_hex(2)}"
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}".encode())
        try:
            url = make_conninfo(server_url, dbname=name)
            with psycopg.connect(url, autocommit=True) as conn:
                bench = Bench(url, conn, scale, only)
                # dbscan_db also turns JIT off, and it would only slow the peer.
                bench.execute("CREATE EXTENSION postgis", "SET jit = off")
                yield bench
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)".encode())

"""Every feature on every kind of table, at 100,000 rows, in the library and against its peer.

A part's name has the form "suggest, text keys", which is what --only matches.
"""

import multiprocessing
import os
import signal
import statistics
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import psycopg

from benchmarks.features import FEATURES, Case, Peer
from benchmarks.harness import Bench
from benchmarks.kinds import KINDS

PEER_TIMEOUT_FACTOR = 3
"""A peer is stopped once it has taken this many times as long as dbscan_db, and at least a second."""


def run_suite(bench: Bench) -> None:
    """Benchmark each feature on each kind of table, then print each feature's range of ratios."""
    ratios: dict[str, list[float]] = defaultdict(list)
    for kind in KINDS:
        with (
            case := Case(replace(bench, repeat_budget_seconds=1), kind, bench.scale_row_count(100_000))
        ).exit_stack:
            for name in [name for name in FEATURES if bench.is_selected(f"{name}, {kind}")]:
                workload = FEATURES[name](case)
                seconds = case.bench.measure_seconds(
                    workload.run_library, workload.setup, warm_up=name not in ratios
                )
                if workload.peer.name not in case.peer_timings:
                    timeout = 120 if workload.peer.is_shared else max(PEER_TIMEOUT_FACTOR * seconds, 1)
                    case.peer_timings[workload.peer.name] = _time_peer(case.bench, workload.peer, timeout)
                peer_seconds, stopped = case.peer_timings[workload.peer.name]
                ratios[name].append(peer_seconds / seconds)
                bench.print_row(
                    f"{name}, {kind}",
                    seconds,
                    workload.peer.name,
                    peer_seconds,
                    "1x",
                    "the peer was stopped" if stopped else "",
                )
    print("\n| feature | lowest ratio | median | highest | cases behind |\n" + "| --- " * 5 + "|")
    for name, feature_ratios in ratios.items():
        spread = " | ".join(
            f"{statistic(feature_ratios):.1f}x" for statistic in (min, statistics.median, max)
        )
        print(f"| {name} | {spread} | {sum(ratio < 1 for ratio in feature_ratios)} |")


def _time_peer(bench: Bench, peer: Peer, timeout: float) -> tuple[float, bool]:
    """Return the peer's seconds and whether it timed out. It runs in a subprocess, as compiled code is not interruptible."""

    def run_peer() -> None:
        os.setsid()  # so that its own workers end with it
        options = "-c jit=off -c client_connection_check_interval=100 -c application_name=peer"
        with psycopg.connect(bench.url, autocommit=True, options=options) as conn:
            child_bench = replace(bench, conn=conn)
            for _ in range(5):
                peer.setup(child_bench)
                sender.send(start := time.monotonic())
                peer.run(child_bench)
                sender.send(time.monotonic() - start)
                conn.execute("DROP TABLE IF EXISTS theirs, cores")

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=run_peer)
    child.start()
    sender.close()
    times: list[float] = []
    while (
        len(times) < 5
        and sum(times) < bench.repeat_budget_seconds / 2
        and receiver.recv()
        and receiver.poll(timeout)
    ):
        times.append(receiver.recv())
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.join()
    bench.execute(
        "SELECT pg_terminate_backend(pid, 600000) FROM pg_stat_activity "
        "WHERE application_name = 'peer' AND datname = current_database()",
        "DROP TABLE IF EXISTS theirs, cores",
    )
    return (min(times), False) if times else (timeout, True)

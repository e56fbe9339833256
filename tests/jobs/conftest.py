"""Fixtures for the tests of jobs."""

import threading
from contextlib import contextmanager

import pytest

from dbscan_db import jobs
from dbscan_db.jobs import runner
from dbscan_db.jobs.incremental import plan, region


@pytest.fixture(autouse=True)
def zero_latency(monkeypatch):
    """Ignore latency, so that a busy machine cannot decide between a repair and a full run."""
    monkeypatch.setattr(
        plan, "RepairBudget", lambda source, rows, entries, _: region.RepairBudget(source, rows, entries, 0)
    )


@pytest.fixture
def workers(monkeypatch):
    """A context manager that runs `count` workers in threads."""
    monkeypatch.setattr(runner, "POLL_INTERVAL_SECONDS", 0.02)

    @contextmanager
    def run_workers(url, count=1):
        stop = threading.Event()
        threads = [
            threading.Thread(target=jobs.worker, args=[url], kwargs={"stop": stop}) for _ in range(count)
        ]
        [thread.start() for thread in threads]
        try:
            yield
        finally:
            stop.set()
            [thread.join() for thread in threads]

    return run_workers

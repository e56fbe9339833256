"""Saved jobs: clusterings that are stored in the database, run repeatedly, and record a history.

Every function takes `db` as `dbscan_db.cluster` does.
"""

from collections.abc import Iterable

lazy from dbscan_db.jobs.define import add, edit, remove, uninstall
lazy from dbscan_db.jobs.runner import run, worker
lazy from dbscan_db.jobs.schema import upgrade
lazy from dbscan_db.jobs.store import Job, check, history, list, pause, resume

__all__ = [
    "Job",
    "add",
    "check",
    "edit",
    "history",
    "list",
    "pause",
    "remove",
    "resume",
    "run",
    "uninstall",
    "upgrade",
    "worker",
]


def __dir__() -> Iterable[str]:
    return __all__

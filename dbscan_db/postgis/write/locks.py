"""Locking a live table without blocking the application."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import psycopg
from psycopg.sql import Composable

from dbscan_db.errors import InputError
from dbscan_db.postgis.connect.executor import BoundQuery
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.connect.transport import QueryResult
from dbscan_db.postgis.names import TableName, format_identifier
from dbscan_db.postgis.statements import compose_sql, load_statement

LOCK_RETRY_TIMEOUT_SECONDS = 10.0  # for row locks and for the lock that ALTER TABLE needs
TABLE_LOCK_TIMEOUT = "60s"  # for table locks whose wait blocks no reader or writer
SET_LONG_LOCK_TIMEOUT = f"SET LOCAL lock_timeout = '{TABLE_LOCK_TIMEOUT}'"
# Lower than deadlock_timeout, so the statement times out before PostgreSQL aborts the application's transaction.
SET_SHORT_LOCK_TIMEOUT = "SET LOCAL lock_timeout = '50ms'"
# The application's triggers may use tables with policies. The source was checked for policies when it was read.
WRITE_SETTINGS = (SET_LONG_LOCK_TIMEOUT, "SET LOCAL row_security = on", "SET LOCAL work_mem = '64MB'")
_SET_DDL_LOCK_TIMEOUT = "SET LOCAL lock_timeout = '200ms'"  # every reader queues behind a waiting ALTER


def iter_attempts(delay_seconds: float, timeout_factor: int = 1) -> Iterator[int]:
    """Yield attempt numbers from 0, sleeping `delay_seconds` between them.

    Stop `timeout_factor` times `LOCK_RETRY_TIMEOUT_SECONDS` after the first attempt failed.
    """
    yield 0
    deadline, attempt = time.monotonic() + timeout_factor * LOCK_RETRY_TIMEOUT_SECONDS, 0
    while time.monotonic() < deadline:
        time.sleep(delay_seconds)
        yield (attempt := attempt + 1)


def build_comment_lock(table: Composable) -> Composable:
    """Build the lock that COMMENT needs. It blocks no reader or writer, and it cancels autovacuum."""
    return compose_sql(t"LOCK TABLE {table} IN SHARE UPDATE EXCLUSIVE MODE")


def build_update_lock(table: Composable, column: str) -> Composable:
    """Build a statement that takes an UPDATE's table locks and checks its privileges, but fires no trigger."""
    return compose_sql(t"EXPLAIN UPDATE {table} SET {column:i} = NULL")


def run_ddl_with_retries(
    session: Session,
    table: Composable,
    *statements: BoundQuery,
    timeout_factor: int = 1,
    vacuum_lock_timeout: str = TABLE_LOCK_TIMEOUT,
) -> Sequence[QueryResult] | None:
    """Run `statements`, which lock `table` exclusively, and retry while the lock is unavailable.

    Return their results, or None on timeout. The caller must commit immediately to release the lock.
    """
    set_timeout = f"SET LOCAL lock_timeout = '{vacuum_lock_timeout}'"
    for _ in iter_attempts(0.3, timeout_factor):
        with suppress(psycopg.errors.LockNotAvailable):
            # Autovacuum yields only to a lock that has waited for deadlock_timeout, which ALTER must not.
            return session.execute_atomically(
                set_timeout,
                build_comment_lock(table),
                _SET_DDL_LOCK_TIMEOUT,
                *statements,
                SET_LONG_LOCK_TIMEOUT,
            )[3:-1]
    return None


def find_publication(session: Session, schema: str) -> str | None:
    """Return a publication that any new table in `schema` would join, or None. The schema need not exist."""
    return session.fetch_one(load_statement("catalog.find_publication"), [schema]).publication


def check_new_table(session: Session, table: TableName, ddl: str) -> None:
    """Raise InputError if creating `table` would add it to a publication.

    `ddl` creates the table manually. After it has run, the same command must accept the empty table.
    """
    if publication := find_publication(session, table.schema):
        raise build_publication_error(str(table), publication, ddl)


def build_publication_error(subject: str, publication: str, ddl: str, alternative: str = "") -> InputError:
    """Build the error for `subject`, a new table or column that subscribers must first create with `ddl`."""
    prefix = f"{alternative}, or " if alternative else ""
    return InputError(
        f"{subject} would be in the publication {format_identifier(publication)}, "
        "whose subscribers stop unless they have it too; "
        f"{prefix}run this on each subscriber and then here, and try again: {ddl}"
    )

"""Labels in a column of the source table, which other sessions may be writing too.

A rerun is one transaction. A large first write has no previous labels to protect, so it fills draft
columns in short transactions and renames them at the end. Neither makes the application a deadlock victim.
"""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import psycopg
from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.errors import Error, IncompleteError
from dbscan_db.postgis import catalog
from dbscan_db.postgis.catalog import build_describe_queries, get_own_metadata
from dbscan_db.postgis.connect.session import ConnectionFactory, Session
from dbscan_db.postgis.metadata import OutputMetadata
from dbscan_db.postgis.names import format_identifier
from dbscan_db.postgis.read.relation import Relation
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.statements import compose_sql, join_with_commas, load_statement
from dbscan_db.postgis.write import copy_in
from dbscan_db.postgis.write.copy_in import ChangeSet, LabelRows
from dbscan_db.postgis.write.locks import (
    SET_LONG_LOCK_TIMEOUT,
    SET_SHORT_LOCK_TIMEOUT,
    WRITE_SETTINGS,
    build_comment_lock,
    build_update_lock,
    iter_attempts,
    run_ddl_with_retries,
)
from dbscan_db.postgis.write.output import (
    PublishHook,
    build_key_join,
    build_trigger_error,
    check_unchanged,
    translate_missing_objects,
)
from dbscan_db.postgis.write.output_columns import OutputColumns
from dbscan_db.progress import log

_JOIN_SETTINGS = ("enable_hashjoin", "enable_mergejoin", "enable_material")


class _BulkUpdate:
    """An update that sets columns of the source t to `values`, which may reference the changed rows s.

    Rows that other sessions have locked are skipped. Any other conflicting lock soon raises LockNotAvailable.
    """

    def __init__(
        self, session: Session, source: ResolvedTable, values: Mapping[str, Composable], changes: ChangeSet
    ) -> None:
        self._session, self._table = session, source.table
        self._all_changes = self._pending_changes = changes
        self.pending_row_count = changes.row_count
        """The number of rows that remain to be written."""
        self._sample_keys = ""
        pairs = [(Identifier(name), value) for name, value in values.items()]
        self._parts: dict[str, Composable] = {
            "table": source.table.sql,
            "same_key": build_key_join([column.name for column in source.key]),
            "key_names": join_with_commas(compose_sql(t"s.{name}") for name in source.key_names),
            "assignments": join_with_commas(SQL("{} = {}").format(*pair) for pair in pairs),
            "differs": SQL(" OR ").join(SQL("t.{} IS DISTINCT FROM {}").format(*pair) for pair in pairs),
        }
        # Force a nested loop, so that each row is written as soon as it is found unlocked.
        joins = _JOIN_SETTINGS if source.table.has_key_index(source.key) else ()
        self._setup_statements = [SET_SHORT_LOCK_TIMEOUT, *(f"SET LOCAL {join} = off" for join in joins)]
        self._reset_statements = [SET_LONG_LOCK_TIMEOUT, *(f"SET LOCAL {join} TO DEFAULT" for join in joins)]

    def write_unlocked_rows(self, *, optimistic: bool, then: Sequence[Composable] = ()) -> None:
        """Write every row that no other session has locked, and run `then`.

        Unless `optimistic`, rows that already have their values are skipped.
        """
        changes = self._pending_changes = self._all_changes
        # Locking a row before writing it costs a third more, so rows that show no locker are written at once.
        # Reading xmax needs the SELECT privilege on the whole table.
        if optimistic and self._table.lockable:
            if (
                self._execute_statements(["update_never_locked"], then)[0].fetchone().written_count
                == changes.row_count
            ):
                self.pending_row_count = 0
                return
            then = ()
        if changes.row_count > copy_in.BATCH_ROWS:
            pending = self._session.create_temporary_table("pending", compose_sql(t"TABLE {changes.sql}"))
            insert = load_statement("write.stage_pending", pending=pending, staged=changes.sql, **self._parts)
            self._pending_changes = ChangeSet(
                pending, (), self._session.execute(insert, changes.values).rowcount
            )
        self._lock_and_write_rows(then)

    def retry_pending_rows(self, before_attempt: Callable[[], None] | None = None) -> None:
        """Write and commit the pending rows as their locks are released, for up to `LOCK_RETRY_TIMEOUT_SECONDS`."""
        for _ in iter_attempts(0.05):
            if before_attempt:
                before_attempt()
            with suppress(psycopg.errors.LockNotAvailable):
                self._lock_and_write_rows()
            self._session.commit(then=WRITE_SETTINGS)
            if not self.pending_row_count:
                return

    def retry_or_raise(self, before_attempt: Callable[[], None] | None = None) -> None:
        """Retry the pending rows, and raise Error if any stay locked."""
        self.retry_pending_rows(before_attempt)
        if self.pending_row_count:
            raise Error(f"Nothing was written: {self.problem}; run again when they are free.")

    @property
    def problem(self) -> str:
        """A description of the rows that stayed locked, for an error message."""
        keys = f" (keys {self._sample_keys})" if self._sample_keys else ""
        return f"other sessions kept {self.pending_row_count:,} of the changed rows of {self._table} locked{keys}"

    def _lock_and_write_rows(self, then: Sequence[Composable] = ()) -> None:
        """Write the pending rows that can be locked, and count the remainder. Raise Error if a trigger interferes."""
        written, pending = (
            result.fetchall()
            for result in self._execute_statements(["update_unlocked", "count_pending"], then)
        )
        if written[0].written_count != written[0].locked_count:
            raise build_trigger_error(str(self._table))
        self.pending_row_count = pending[0].row_count if pending else 0
        self._sample_keys = "; ".join(row.key for row in pending)

    def _execute_statements(self, names: list[str], then: Sequence[Composable]) -> Sequence[Any]:
        """Run the statements `names` and `then` atomically under the short lock timeout. Return the former's results."""
        rows = self._pending_changes
        queries = [
            (load_statement(f"write.{name}", staged=rows.sql, **self._parts), rows.values) for name in names
        ]
        results = self._session.execute_atomically(
            *self._setup_statements, *queries, *then, *self._reset_statements
        )
        return results[len(self._setup_statements) :][: len(queries)]


def _split_change_set(session: Session, staged: ChangeSet) -> list[ChangeSet]:
    """Split the temporary table `staged` into batches by ctid range."""
    batch_rows = copy_in.BATCH_ROWS
    starts = [
        row.ctid
        for row in session.execute(
            load_statement("write.select_batch_starts", staged=staged.sql), [batch_rows]
        )
    ]
    subquery = compose_sql(
        t"(SELECT * FROM {staged.sql} WHERE ctid >= $1::text::tid AND ctid < $2::text::tid)"
    )
    limits = pairwise([*starts, "(4294967294,0)"])
    return [
        ChangeSet(subquery, pair, min(batch_rows, staged.row_count - k * batch_rows))
        for k, pair in enumerate(limits)
    ]


class _ParallelFill:
    """A writer that commits each batch separately, on the main session and on worker sessions.

    Nothing waits for a worker to connect, and a batch that fails on a worker is queued again.
    """

    def __init__(
        self,
        source: ResolvedTable,
        values: Mapping[str, Composable],
        batches: Sequence[ChangeSet],
        check_table: Callable[[Session], None],
        *,
        optimistic: bool,
    ) -> None:
        """Queue `batches`. `check_table` runs first in each writing transaction, and takes the table locks or raises."""
        self._check_table = check_table
        self._source, self._values, self._optimistic = source, values, optimistic
        self._queue = deque(batches)
        self._active_sessions: list[Session] = []
        self._condition = threading.Condition()
        self._stopped = False

    def run(self, session: Session, worker_count: int) -> None:
        """Write all batches, on `session` and on up to `worker_count` worker sessions."""
        for _ in range(min(worker_count, len(self._queue) - 1) if session.connection_factory else 0):
            threading.Thread(
                target=self._run_worker, args=(session, session.connection_factory), daemon=True
            ).start()
        try:
            while batch := self._take_batch():
                self._write_batch(session, batch)
        finally:
            with self._condition:
                self._stopped = True
                for worker in self._active_sessions:
                    worker.cancel()
                # No worker may still be writing when the run releases its lock on the output.
                self._condition.wait_for(lambda: not self._active_sessions)
                session.worker_sessions = []

    def _write_batch(self, session: Session, batch: ChangeSet) -> None:
        update = _BulkUpdate(session, self._source, self._values, batch)
        # The commit that publishes the column is synchronous, so it also flushes these commits.
        session.commit(then=[*WRITE_SETTINGS, "SET LOCAL synchronous_commit = off"], wait=False)
        self._check_table(session)
        with suppress(psycopg.errors.LockNotAvailable):
            update.write_unlocked_rows(optimistic=self._optimistic)
        session.commit(then=WRITE_SETTINGS)
        if update.pending_row_count:
            update.retry_or_raise(before_attempt=lambda: self._check_table(session))

    def _take_batch(self) -> ChangeSet | None:
        """Return the next batch, or None once the queue is empty and no worker can requeue one."""
        with self._condition:
            self._condition.wait_for(lambda: self._queue or not self._active_sessions)
            return self._queue.popleft() if self._queue else None

    def _run_worker(self, session: Session, connection_factory: ConnectionFactory) -> None:
        """Write batches on a new connection until the queue is empty, the run stops or a batch fails."""
        with (
            suppress(psycopg.Error, Error),
            connection_factory() as client,
            Session(client, None, None).open_transaction() as worker,
        ):
            while True:
                with self._condition:
                    if self._stopped or not self._queue:
                        return
                    unfinished = [self._queue.popleft()]
                    self._active_sessions.append(worker)
                    session.worker_sessions = [*self._active_sessions]
                try:
                    self._write_batch(worker, unfinished[0])
                    unfinished = []
                finally:
                    with self._condition:
                        self._queue += unfinished
                        self._active_sessions.remove(worker)
                        self._condition.notify_all()


class ColumnOutput(OutputColumns):
    """An output that writes the labels to columns of the source table."""

    def publish_changes(
        self,
        snapshot: Relation,
        changes: LabelRows,
        highest_id: int,
        locks: Sequence[Composable],
        hooks: Sequence[PublishHook],
    ) -> None:
        """Fill and rename draft columns for a large first write, or else update the columns in place."""
        table, metadata_by_column = self.table, self._build_metadata_by_column(highest_id, complete=True)
        is_first_write = (
            len(self._missing_columns) == len(self._content_by_column)
            and not self.session.in_callers_transaction
        )
        indexed = table.has_key_index(self.source.key) and not table.inherited
        # A trigger would see the draft's name, and its side effects would persist if the run then failed.
        if is_first_write and indexed and not changes.fits_one_batch and not self.list_triggers():
            self._fill_drafts(snapshot, changes, metadata_by_column, locks, hooks)
        elif outdated := [
            name for name, content in self._content_by_column.items() if content not in self.names
        ]:
            self._update_columns(
                self._stage_with_filled_rows(snapshot, changes, outdated), metadata_by_column, locks, hooks
            )
        else:
            self._update_columns(
                changes.build_change_set(snapshot, self.measures), metadata_by_column, locks, hooks
            )

    def _build_value(self, name: str) -> Composable:
        """Return the SQL value for the column `name`: NULL for a measure that this method does not compute."""
        content = self._content_by_column[name]
        return compose_sql(t"s.{self.staging_columns[content]}") if content in self.names else SQL("NULL")

    def _stage_with_filled_rows(
        self, snapshot: Relation, changes: LabelRows, filled_columns: list[str]
    ) -> ChangeSet:
        """Stage `changes`, and every other row that has a value in `filled_columns`, with its current labels."""
        staged = changes.stage_changes(snapshot, self.measures)
        if not filled_columns:
            return staged
        stored = {content: name for content, name in self.names.items() if name in self.table.columns}
        insert = load_statement(
            "write.stage_filled_rows",
            staged=staged.sql,
            staging_columns=join_with_commas(
                [*self.source.key_names, *(self.staging_columns[content] for content in stored)]
            ),
            columns=join_with_commas([self.key, *map(Identifier, stored.values())]),
            table=self.table.sql,
            filled_columns=join_with_commas(map(Identifier, filled_columns)),
            same_key=build_key_join([column.name for column in self.source.key]),
        )
        return staged._replace(row_count=staged.row_count + self.session.execute(insert).rowcount)

    def _update_columns(
        self,
        changes: ChangeSet | None,
        metadata_by_column: dict[str, OutputMetadata],
        locks: Sequence[Composable],
        hooks: Sequence[PublishHook],
    ) -> None:
        """Write `changes` and run `hooks` in one transaction, then write the rows that were locked."""
        session, values = self.session, {name: self._build_value(name) for name in self._content_by_column}
        update = changes and _BulkUpdate(session, self.source, values, changes)
        self._add_columns({name: name for name in self._missing_columns})
        session.commit(then=WRITE_SETTINGS, wait=False)
        for attempt in iter_attempts(0.3):
            self._lock_table(
                *locks, for_comment=bool(attempt or self._build_comment_statements(metadata_by_column))
            )
            # A failure releases every row lock, since the blocking transaction may be waiting for one.
            with suppress(psycopg.errors.LockNotAvailable), session.open_savepoint():
                comments = self._build_comment_statements(metadata_by_column)
                if update:
                    update.write_unlocked_rows(optimistic=not attempt, then=comments)
                elif comments:
                    session.execute_batch(*comments)
                if update and update.pending_row_count and not session.in_callers_transaction:
                    incomplete = {
                        name: replace(metadata, complete=False)
                        for name, metadata in metadata_by_column.items()
                    }
                    incomplete_comments = self._build_comment_statements(incomplete, force=True)
                    self.table = self._describe_table(
                        SET_SHORT_LOCK_TIMEOUT, *incomplete_comments, SET_LONG_LOCK_TIMEOUT
                    )
                break
        else:
            raise Error(
                f"Other sessions kept a lock that writing {self.name} needs, so nothing was written; "
                "run again when they have finished."
            )
        # The caller's transaction must get all rows or none.
        if update and update.pending_row_count and session.in_callers_transaction:
            update.retry_or_raise()
        for hook in hooks:
            hook(session)
        if not comments and not (update and update.pending_row_count):
            self._update_counts(metadata_by_column)
        if update and update.pending_row_count:
            # The cleanup would treat a column with incomplete metadata as unpublished, and drop it.
            session.run_script("SET CONSTRAINTS ALL IMMEDIATE")
            session.check_canceled()
            self._keep_added_columns()
            session.commit(then=WRITE_SETTINGS)
            self._write_pending_rows(update, metadata_by_column)
        else:
            session.commit(then=WRITE_SETTINGS, wait=self._added_columns is not None)
            self._keep_added_columns()

    def _update_counts(self, metadata_by_column: Mapping[str, OutputMetadata]) -> None:
        """Update the role counts in the metadata, if the lock is free.

        Changed counts alone do not justify waiting for a VACUUM or canceling one.
        """
        stored = get_own_metadata(self.table, self.names["labels"])
        if self.table.owned and stored and stored.counts != metadata_by_column[self.names["labels"]].counts:
            with suppress(psycopg.errors.LockNotAvailable):
                lock = build_comment_lock(self.table.sql) + SQL(" NOWAIT")
                self.session.execute_atomically(
                    lock, *self._build_comment_statements(metadata_by_column, force=True)
                )

    def _write_pending_rows(self, update: _BulkUpdate, metadata_by_column: dict[str, OutputMetadata]) -> None:
        """Write the rows that were locked when the others were published, or raise IncompleteError."""
        pending_count = update.pending_row_count
        try:
            update.retry_pending_rows(before_attempt=self._lock_table)
            if not update.pending_row_count:
                self._lock_table(for_comment=True)
                self.session.execute_batch(*self._build_comment_statements(metadata_by_column))
                self.session.commit()
                return
            problem = update.problem
        except KeyboardInterrupt:
            log.warning(
                f"The labels are published, but for up to {pending_count:,} rows; run again to finish them."
            )
            raise
        except (psycopg.Error, Error) as error:
            cause = str(error).splitlines()[0].partition(";")[0].removesuffix(", so nothing was written")
            problem = f"finishing the {pending_count:,} rows that other sessions held failed ({cause})"
        raise IncompleteError(f"The labels are published, but {problem}; run again to finish them.")

    def _fill_drafts(
        self,
        snapshot: Relation,
        changes: LabelRows,
        metadata_by_column: dict[str, OutputMetadata],
        locks: Sequence[Composable],
        hooks: Sequence[PublishHook],
    ) -> None:
        """Fill draft columns in batches, then run `hooks` and rename the drafts in one transaction."""
        session, table = self.session, self.table.sql
        drafts = {name: self._get_draft_name(name) for name in self._content_by_column}
        values = {draft: self._build_value(name) for name, draft in drafts.items()}
        existing_drafts = [draft for draft in values if draft in self.table.columns]
        batches = None if existing_drafts else changes.split_batches(snapshot, self.measures)
        worker_count = 0 if batches is None or self.table.temporary else snapshot.threads.count - 1
        if batches is None:  # values from an interrupted run are cleared or overwritten
            batches = _split_change_set(
                session, self._stage_with_filled_rows(snapshot, changes, existing_drafts)
            )
        if not self._add_columns(drafts):
            self._accept_description(self._describe_table())
        session.commit()
        with translate_missing_objects(self.name):
            check = partial(self._check_batch, drafts=list(values))
            _ParallelFill(self.source, values, batches, check, optimistic=not existing_drafts).run(
                session, worker_count
            )
            session.commit(then=[*WRITE_SETTINGS, *locks])
        for hook in hooks:
            hook(session)
        renames = [
            compose_sql(t"ALTER TABLE {table} RENAME {draft:i} TO {name:i}") for name, draft in drafts.items()
        ]
        statements = [
            compose_sql(t"LOCK TABLE {table}"),
            *build_describe_queries(session, self.table.name),
            *renames,
        ]
        with translate_missing_objects(self.name):
            results = run_ddl_with_retries(
                session,
                table,
                *statements,
                *self._build_comment_statements(metadata_by_column),
                self._publication_query,
                timeout_factor=6,
            )
        if not results:
            raise Error(
                f"Another transaction keeps {self.table} in use, so the new labels cannot be published; "
                "run again when it has ended, or use `into`."
            )
        check_unchanged(
            self.table, catalog.parse_table_description(iter(results[1:])), [*self._watched_columns, *values]
        )
        self._check_unpublished(results[-1].fetchone().publication)
        session.commit()
        self._keep_added_columns()

    def _check_batch(self, session: Session, drafts: Sequence[str]) -> None:
        """Take the table locks of an UPDATE on `session`, and raise if DDL since the last batch makes it unsafe."""
        lock = build_update_lock(self.table.sql, drafts[0])
        _, publication, *description = session.execute_batch(
            lock, self._publication_query, *build_describe_queries(session, self.table.name)
        )
        table = catalog.parse_table_description(iter(description))
        check_unchanged(self.table, table, drafts)
        assert isinstance(table, catalog.Table)
        self._check_unpublished(publication.fetchone().publication)
        if triggers := table.list_fired_triggers(catalog.UPDATE, [*self._content_by_column, *drafts]):
            raise Error(
                f"The update trigger {', '.join(map(format_identifier, triggers))} was created or enabled "
                f"on {table} during the write, so the run stopped before firing it; "
                "run again with `into` or `fire_triggers`."
            )

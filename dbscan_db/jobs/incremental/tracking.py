"""Change tracking for an incremental job: the triggers, their log, the facts that validate it, and the row state."""

import hashlib
import json
from datetime import timedelta
from typing import Any, NamedTuple

import psycopg
from psycopg.sql import SQL, Composable, Identifier, Literal

from dbscan_db.engine import ids
from dbscan_db.errors import Error
from dbscan_db.jobs.incremental.eligibility import LabelInputs, build_tracked_tables_query
from dbscan_db.postgis.connect.executor import Query
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.metadata import RAW_SQL_OPTIONS, get_recorded_options
from dbscan_db.postgis.read.labeled import LabelReader
from dbscan_db.postgis.read.snapshot import Snapshot
from dbscan_db.postgis.statements import compose_sql, join_with_and, join_with_commas, load_statement
from dbscan_db.postgis.write.copy_in import InMemoryLabels
from dbscan_db.postgis.write.locks import find_publication, run_ddl_with_retries
from dbscan_db.postgis.write.output import Output
from dbscan_db.postgis.write.pending import PendingWrite

MAX_REFRESH_FRACTION = 0.05  # of the rows; updating more of them is slower than rebuilding the state
_FACT_CHANGE_REASONS = {
    "software": "dbscan_db, PostgreSQL or an extension changed",
    "options": "the options changed",
    "partitions": "the table was replaced, or its partitions changed",
    "files": "the table was truncated or rewritten",
    "columns": "the table's columns changed",
    "conditions": "a name or a constant in a condition has a new meaning",
    "triggers": "a trigger was disabled or dropped",
    "space": "the geometries changed in kind",
    "output": "the output table was altered",
    "published": "a publication of the schema dbscan_db came or went",
}
_CATALOG_FACTS = ("partitions", "files", "columns", "triggers")
VERSION = 2
"""Increment this when the format of the triggers or the state changes. Each job then replaces its own, in one full run."""
MAX_ROWS_PER_STATEMENT = 100_000  # a larger statement marks the log as incomplete
MAX_LOG_BYTES = 64 * 2**20
MAX_COMPARED_BYTES = 8 * 2**20  # of large values that an update's trigger may read
_TRANSITIONS = {
    "insert": "REFERENCING NEW TABLE AS __after",
    "update": "REFERENCING OLD TABLE AS __before NEW TABLE AS __after",
    "delete": "REFERENCING OLD TABLE AS __before",
}


class Tracking:
    """An incremental job's change log and triggers, and the SQL slots that its statements share."""

    tables: list[Any]
    """The tracked tables, as last read from the catalog."""
    log_entry_count: int
    """The number of log entries that this run's snapshot sees."""

    def __init__(self, job_id: int, output: Output, inputs: LabelInputs) -> None:
        self.job_id, self.output, self.names = job_id, output, TrackingObjects.from_job_id(job_id)
        self.session, self.source, self._inputs = output.session, output.source, inputs
        self._tables_query = build_tracked_tables_query(output, self.names.function)
        # These tables can be recreated at any time, which no subscriber could follow. Unlogged ones are not published.
        self._published = bool(find_publication(self.session, "dbscan_db"))
        keys = self.source.key_names
        self.session.local_settings[_format_writing_setting(job_id)] = "on"  # from the next transaction on
        self.parts: dict[str, Composable] = self.names._asdict() | {
            "table": self.source.table.sql,
            "key": output.key,
            "keys": join_with_commas(keys),
            "key_columns": join_with_commas(column.sql for column in self.source.key),
            "columns": join_with_commas(map(Identifier, inputs.columns)),
            "key_order": self.source.key_order,
            "same_key": join_with_and(compose_sql(t"s.{name} = b.{name}") for name in keys),
            "role_number": load_statement("write.role_number"),
            "unlogged": SQL("UNLOGGED" if self._published else ""),
        }

    def load_statement(self, name: str, /, **parts: Composable) -> Composable:
        """Load the statement `name`, filling its slots from `parts` and `self.parts`."""
        return load_statement(name, **self.parts | parts)

    def read_baseline(self, max_age: timedelta) -> tuple[Any, str | None]:
        """Return the last full run's baseline, and the reason if the log may have missed a change since.

        This takes the transaction's snapshot. A baseline older than `max_age` is flagged as stale.
        """
        object_names = [name.as_string() for name in (self.names.log, self.names.lost, self.names.state)]
        baselines, tables, (self._status,) = self.session.execute_batch(
            (load_statement("incremental.select_baseline"), [self.job_id, max_age]),
            self._tables_query,
            (load_statement("tracking.select_log_status"), object_names),
        )
        self.tables = tables.fetchall()
        if not (baseline := baselines.fetchone()) or self._status.emptied:
            return None, "there is no earlier run to build on"
        self._facts = self._compute_facts()
        for name, reason in _FACT_CHANGE_REASONS.items():
            if self._facts[name] != baseline.facts.get(name):
                return baseline, reason
        if self._status.lost:
            edited = ", or the output table was edited" if self.output.options.into else ""
            return baseline, f"more rows changed than the log holds, or one could not be logged{edited}"
        self._record_log_read(*self.session.fetch_one(self.load_statement("tracking.read_log")))
        return baseline, None

    def install_triggers(self) -> bool:
        """Create the triggers and an empty log. Return False if the table could not be locked or its partitions changed."""
        previous_oids = [table.oid for table in self.tables]
        columns = self._inputs.columns
        plain = join_with_commas(
            compose_sql(t"CASE WHEN true THEN {name:i} END AS {name:i}") for name in columns
        )
        body = _build_function_body(self.job_id, self.output, columns, self._status.server)
        create_statements = [
            self.load_statement("tracking.create_log", plain=plain),
            self.load_statement("tracking.secure_log"),
            self.load_statement("tracking.create_function", body=body),
        ]
        if not install_triggers(self.job_id, self.output, self.tables, create_statements):
            return False
        self.tables = self.session.execute(*self._tables_query).fetchall()
        self._facts = self._compute_facts()
        self._record_log_read(0, "{}")
        return [
            table.oid for table in self.tables
        ] == previous_oids  # a partition may have been attached during the lock wait

    def guard_output(self) -> dict[str, str]:
        """Add the guard triggers to an `into` table once the labels are written, and return the facts to store."""
        if not self.output.options.into:
            return self._facts
        statements = _build_guard_triggers(
            self.job_id, self.session, self.session.execute(*self._tables_query).fetchall()
        )
        self.tables = self.session.execute_batch(*statements, self._tables_query)[-1].fetchall()
        return self._facts | {"output": self._compute_facts()["output"]}

    def _record_log_read(self, entries: int, transactions: str) -> None:
        """Record the log's entry count and the `transactions` that wrote those entries."""
        self.log_entry_count = entries
        self.parts["seen"] = load_statement("tracking.entry_is_visible", transactions=Literal(transactions))

    def _compute_facts(self) -> dict[str, str]:
        """Return a digest of each fact. While all are unchanged and no change is lost, the log is complete."""
        source, geometry = self.source, self.source.space.geometry
        facts: dict[str, Any] = {
            name: [getattr(table, name) for table in self.tables if not table.is_output]
            for name in _CATALOG_FACTS
        }
        facts["software"] = [VERSION, self._status.server, self._status.extensions]
        facts["output"] = [[getattr(m, name) for name in _CATALOG_FACTS] for m in self.tables if m.is_output]
        facts["options"] = [get_recorded_options(source.request), self.output.name, self.output.names]
        options = source.request.get_options()
        facts["options"] += [options[name] for name in (*RAW_SQL_OPTIONS, "aggregate") if name in options]
        facts["conditions"] = self._inputs.conditions
        facts["space"] = [source.description, [*map(str, source.key)], geometry and geometry.points_only]
        # These are in the CRS's units, which spatial_ref_sys can redefine.
        facts["space"] += [source.space.eps, source.thresholds]
        facts["published"] = self._published
        return {name: _compute_digest(value) for name, value in facts.items()}


class IncrementalState(LabelReader):
    """The stored label and role of each row, and the size of each cluster.

    It is valid only while the job has a row in dbscan_db.baselines, which commits with the labels.
    """

    def __init__(self, tracking: Tracking) -> None:
        self._tracking, self._session, self.source = tracking, tracking.session, tracking.source
        self.names = {"labels": "__label", "roles": "__role"}
        self.labeled_query = compose_sql(t"TABLE {tracking.names.state}")

    def build_store_statements(self, keyed: Composable) -> list[Query]:
        """Build the statements that store `keyed`, a table of keys, labels and roles. A NULL role deletes the row."""
        return [
            self._load_statement(name, keyed=keyed) for name in ("delete_state_rows", "insert_state_rows")
        ]

    def refresh(self, snapshot: Snapshot, pending: PendingWrite, entries: int) -> bool:
        """Store only the rows that a full run changed, or return False if they are too many.

        The log must contain every deleted key.
        """
        max_rows = MAX_REFRESH_FRACTION * sum(pending.roles)
        labels = pending.labels.in_memory
        if max(entries, pending.written) > max_rows or labels is None:
            return False
        logged = compose_sql(t"(SELECT DISTINCT {self._tracking.output.key} FROM {self._tracking.names.log})")
        self._session.execute(self._load_statement("delete_state_rows", keyed=logged))
        changes = ids.diff_labels(labels, self.read_labels(snapshot), roles=True)
        if len(changes.ids) > max_rows:
            return False
        staged = InMemoryLabels(changes).stage_changes(snapshot).sql
        statements = [compose_sql(t"ANALYZE {staged} (__role)"), *self.build_store_statements(staged)]
        self._session.execute_batch(*statements, self._load_statement("delete_empty_sizes"))
        return True

    def rebuild(self, snapshot: Snapshot, pending: PendingWrite) -> bool:
        """Recreate the state from a full run. Return False if another session, such as pg_dump, locks the old one."""
        session, names = self._session, self._tracking.names
        try:
            session.execute_atomically(
                "SET LOCAL lock_timeout = '3s'",
                compose_sql(t"DROP TABLE IF EXISTS {names.state}, {names.sizes}"),
                "SET LOCAL lock_timeout TO DEFAULT",
                self._load_statement("create_state"),
            )
        except psycopg.errors.LockNotAvailable:
            return False
        pending.labels.insert_into(snapshot, names.state)
        session.run_script("SET LOCAL maintenance_work_mem = '256MB'", self._load_statement("index_state"))
        return True

    def _load_statement(self, name: str, **parts: Composable) -> Composable:
        return self._tracking.load_statement(f"incremental.{name}", **parts)


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class TableInUseError(Error):
    """The triggers cannot be removed, because another transaction holds a lock on the table."""


class TrackingObjects(NamedTuple):
    """The names of an incremental job's objects in the dbscan_db schema."""

    function: Identifier
    log: Identifier
    """The key of each changed row; where __old is true, also the values that it had before."""
    lost: Identifier
    """A sequence that has been set if any change went unlogged."""
    state: Identifier
    """Each row's key, label and role."""
    sizes: Identifier
    """The number of rows with each label."""

    @classmethod
    def from_job_id(cls, job_id: int) -> TrackingObjects:
        """Return the names for the job `job_id`."""
        return cls(*(Identifier("dbscan_db", f"{name}_{job_id}") for name in ("track", *cls._fields[1:])))


def build_invalidation(job_id: int) -> Composable:
    """Build the statement that deletes the job's baseline, which invalidates its state."""
    return load_statement("tracking.delete_baseline", job=Literal(job_id))


def remove_triggers(session: Session, job_id: int) -> None:
    """Drop the job's triggers, log and state, or raise TableInUseError. The caller must commit immediately."""
    names = TrackingObjects.from_job_id(job_id)
    drop_statements = [
        build_invalidation(job_id),
        compose_sql(t"DROP FUNCTION IF EXISTS {names.function}() CASCADE"),
        compose_sql(t"DROP TABLE IF EXISTS {names.log}, {names.state}, {names.sizes}"),
        compose_sql(t"DROP SEQUENCE IF EXISTS {names.lost}"),
    ]
    if not (trigger := _fetch_triggers(session, names).fetchone()):
        session.execute_batch(*drop_statements)
    elif not run_ddl_with_retries(session, Identifier(trigger.schema, trigger.table), *drop_statements):
        raise TableInUseError(
            f"Another transaction keeps {trigger.schema}.{trigger.table} in use, so the job's triggers cannot be "
            "removed; try again when it has ended."
        )


def _format_writing_setting(job_id: int) -> str:
    """Return the name of the setting by which the triggers recognize the job's own writes."""
    return f"dbscan_db.writing_{job_id}"


def install_triggers(
    job_id: int, output: Output, tables: list[Any], create_statements: list[Composable]
) -> bool:
    """Run `create_statements`, which create an empty log and the function, and add triggers to `tables`.

    Return False if the source table could not be locked. The caller must commit immediately.
    """
    session, table, names = output.session, output.source.table.sql, TrackingObjects.from_job_id(job_id)
    existing, oids = _fetch_triggers(session, names).fetchall(), {table_row.oid for table_row in tables}
    obsolete_triggers = [
        (Identifier(t.name), Identifier(t.schema, t.table)) for t in existing if t.oid not in oids
    ]
    session.execute(build_invalidation(job_id))
    results = run_ddl_with_retries(
        session,
        table,
        # Waits for open writers, whose changes the new log would miss.
        compose_sql(t"LOCK TABLE {table} IN SHARE ROW EXCLUSIVE MODE"),
        compose_sql(t"DROP TABLE IF EXISTS {names.log}"),
        compose_sql(t"DROP SEQUENCE IF EXISTS {names.lost}"),
        compose_sql(t"CREATE SEQUENCE {names.lost}"),
        *create_statements,
        compose_sql(t"REVOKE ALL ON FUNCTION {names.function}() FROM PUBLIC"),
        *(SQL("DROP TRIGGER {} ON {}").format(*trigger) for trigger in obsolete_triggers),
        *_build_trigger_ddl(job_id, [table_row for table_row in tables if not table_row.is_output], existing),
    )
    return results is not None


def _build_guard_triggers(job_id: int, session: Session, tables: list[Any]) -> list[Composable]:
    """Build the triggers that record any other session's write to an `into` table as a lost change."""
    existing = _fetch_triggers(session, TrackingObjects.from_job_id(job_id)).fetchall()
    return _build_trigger_ddl(job_id, [table_row for table_row in tables if table_row.is_output], existing)


def _fetch_triggers(session: Session, names: TrackingObjects) -> Any:
    return session.execute(load_statement("tracking.select_triggers"), [names.function.as_string()])


def _build_trigger_ddl(job_id: int, tables: list[Any], existing: list[Any]) -> list[Composable]:
    """Build the statements that create and enable the triggers that `tables` lack.

    Statement triggers fire only on the table that a statement names, so each partition has its own.
    """
    enabled = {(row.oid, row.name): row.enabled for row in existing}
    statements: list[Composable] = []
    for table in tables:
        kinds = [*_TRANSITIONS, "replica"] if table.leaf else [*_TRANSITIONS]
        if len(tables) > 1 and not table.is_output:
            kinds.append("move" if table.leaf else "updating")
        for kind in kinds:
            name, when = f"dbscan_db_{job_id}_{kind}", "REPLICA" if kind == "replica" else "ALWAYS"
            parts = _build_move_parts(job_id) | {
                "name": Identifier(name),
                "table": Identifier(table.schema, table.table),
                "event": SQL(kind),
                "referencing": SQL("" if table.is_output else _TRANSITIONS.get(kind, "")),
                "function": TrackingObjects.from_job_id(job_id).function,
                "argument": SQL("'guard'" if table.is_output else ""),
            }
            if (table.oid, name) not in enabled:
                form = "statement" if kind in _TRANSITIONS else kind
                statements.append(load_statement(f"tracking.create_{form}_trigger", **parts))
            if enabled.get((table.oid, name)) != when[0]:  # pg_trigger keeps the first letter
                statements.append(load_statement("tracking.enable_trigger", when=SQL(when), **parts))
    return statements


def _build_move_parts(job_id: int) -> dict[str, Composable]:
    """Return the SQL slots that detect rows moving between partitions."""
    return {
        "updating": Literal(f"dbscan_db.updating_{job_id}"),
        "statement_token": load_statement("tracking.statement_token"),
    }


def _build_function_body(job_id: int, output: Output, watched: list[str], server_version: int) -> Literal:
    """Build the body of the trigger function, which logs changes to the `watched` columns."""
    names, key = TrackingObjects.from_job_id(job_id), [column.name for column in output.source.key]
    parts = _build_move_parts(job_id) | {
        "log": names.log,
        "key_columns": join_with_commas(map(Identifier, key)),
        "columns": join_with_commas(map(Identifier, watched)),
        "row_bytes": SQL(" + ").join(
            compose_sql(t"coalesce(pg_column_size({name:i}), 0)::int8") for name in watched
        ),
        "old_values_or_new_key": join_with_commas(
            SQL("coalesce(o.{0}, n.{0})" if name in key else "o.{0}").format(Identifier(name))
            for name in watched
        ),
        "writing": Literal(_format_writing_setting(job_id)),
        "log_name": Literal(names.log.as_string()),
        "lost_name": Literal(names.lost.as_string()),
        "max_rows": Literal(MAX_ROWS_PER_STATEMENT),
        "max_bytes": Literal(MAX_LOG_BYTES),
        "max_compared_bytes": Literal(MAX_COMPARED_BYTES),
    }
    has_toast_chunk_id = server_version >= 170000

    def load_fragment(name: str, **extra_parts: Composable) -> Composable:
        return load_statement(f"tracking.{name}", **parts | extra_parts)

    def build_log_insert(rows: Composable) -> Composable:
        return load_fragment(
            "log_if_fits",
            rows=rows,
            fits=load_fragment("fits_in_log", rows=SQL("__count"), bytes=SQL("__bytes")),
        )

    def build_change_insert(compared: list[str]) -> Composable:
        image = (
            load_fragment("column_image", column=name) if has_toast_chunk_id else name
            for name in map(Identifier, compared)
        )
        return build_log_insert(load_fragment("changed_rows", image=join_with_commas(image)))

    # Labels are compared too, so that the next run restores one that another session overwrote.
    labels = [] if output.options.into else list(output.names.values())
    text = load_fragment(
        "function_body",
        keys_fit=load_fragment("fits_in_log", rows=SQL("__logged"), bytes=SQL("0")),
        log_moved=build_log_insert(SQL("SELECT true, {columns} FROM (SELECT OLD.*) r").format(**parts)),
        log_deleted=build_log_insert(SQL("SELECT true, {columns} FROM __before").format(**parts)),
        slow_to_compare=SQL("false") if has_toast_chunk_id else load_fragment("slow_to_compare"),
        log_changed_inputs=build_change_insert(watched),
        log_changed=build_change_insert(watched + labels),
    )
    return Literal(text.as_string())

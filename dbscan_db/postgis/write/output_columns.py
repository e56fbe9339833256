"""The output columns of the source table: their names, validation, metadata, creation, and removal after a failure."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import psycopg
from psycopg.sql import SQL, Composable, Literal

from dbscan_db.errors import Error, InputError, pending_cleanup_messages
from dbscan_db.postgis import catalog
from dbscan_db.postgis.catalog import (
    INTEGER_BYTES,
    SYSTEM_COLUMNS,
    UPDATE,
    Table,
    TableColumn,
    build_describe_queries,
    get_column_metadata,
    get_own_metadata,
    lookup_tables,
)
from dbscan_db.postgis.connect.database import translate_errors
from dbscan_db.postgis.connect.executor import BoundQuery
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.connect.transport import Query
from dbscan_db.postgis.metadata import PREDICTED_PREFIX, OutputMetadata, parse_metadata
from dbscan_db.postgis.names import TableName, format_identifier, resolve_column_name
from dbscan_db.postgis.read.labeled import COLUMN_TYPES
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.statements import compose_sql, join_with_commas, load_statement
from dbscan_db.postgis.write.locks import (
    build_comment_lock,
    build_publication_error,
    build_update_lock,
    run_ddl_with_retries,
)
from dbscan_db.postgis.write.output import (
    Output,
    check_unchanged,
    format_lock_name,
    translate_missing_objects,
)
from dbscan_db.progress import log

# PostgreSQL counts dropped columns toward its limit of 1,600, which a job that keeps failing would reach.
MAX_DROPPED_COLUMNS = 100
_VACUUM_LOCK_TIMEOUT = "2s"  # above the default deadlock_timeout, after which autovacuum is canceled
_COMPATIBLE_TYPES = {
    "bigint": tuple(INTEGER_BYTES),
    "text": ("text", "varchar"),
    "double precision": ("float8",),
}
_READ_ONLY_KINDS = {"v": "a view", "m": "a materialized view"}
_MAX_TABLE_COLUMNS = 1600  # dropped columns count toward this limit
_DRAFT = "draft"


class _AddedColumns:
    """Columns of `table` that are committed before their labels are."""

    def __init__(self, session: Session, table: Table, names: Sequence[str]) -> None:
        self._session, self._table, self._names = session, table, names
        self._remaining: Mapping[str, Sequence[str]] = {str(table): names}
        """Column names by table name. A partition that was detached has columns of its own."""

    def cancel_cleanup(self) -> None:
        """Keep the columns even if the run fails, because they hold published labels."""
        self._remaining = {}
        if self._exit_message in pending_cleanup_messages:
            pending_cleanup_messages.remove(self._exit_message)

    @contextmanager
    def drop_on_failure(self) -> Iterator[None]:
        """Drop the unpublished columns if the block raises, and report any that remain.

        Enter this on `Session.exit_stack`, before the commit that adds the columns.
        """
        self._exit_message = self._describe_remaining()
        pending_cleanup_messages.append(self._exit_message)
        try:
            yield
        except BaseException as error:
            if self._remaining:
                with suppress(psycopg.Error, Error, KeyboardInterrupt):
                    self._drop_columns()
            if self._remaining:
                _report_remaining(error, self._describe_remaining())
            raise
        finally:
            self.cancel_cleanup()

    def _drop_columns(self) -> None:
        session, table = self._session, self._table
        session.rollback()
        self._remaining = self._find_unpublished()
        if not self._remaining or table.attribute_count - len(table.columns) >= MAX_DROPPED_COLUMNS:
            return
        for table_name, names in self._remaining.items():
            drop = _build_drop(table_name, names)
            if run_ddl_with_retries(session, SQL(table_name), drop, vacuum_lock_timeout=_VACUUM_LOCK_TIMEOUT):
                session.commit()
                self._remaining = {key: value for key, value in self._remaining.items() if key != table_name}

    def _find_unpublished(self) -> dict[str, list[str]]:
        """Return the added columns whose metadata is incomplete, by table name.

        This queries the catalog, since an interrupted commit may or may not have taken effect.
        """
        table = self._table
        rows = self._session.execute(
            load_statement("catalog.list_local_columns"), [table.member_oids, self._names]
        )
        columns = rows.fetchall()
        unpublished = {
            column.name
            for column in columns
            if column.oid == table.name.oid
            and (metadata := parse_metadata(column.comment))
            and not metadata.complete
        }
        remaining: dict[str, list[str]] = {}
        for column in columns:
            if column.name in unpublished:
                remaining.setdefault(column.table_name, []).append(column.name)
        return remaining

    def _describe_remaining(self) -> str:
        columns = ", ".join(
            f"{table_name}.{format_identifier(name)}"
            for table_name, names in self._remaining.items()
            for name in names
        )
        drops = "; ".join(_build_drop(*pair).as_string() for pair in self._remaining.items())
        return f"The run added {columns} and did not drop it; run again to reuse it, or run: {drops}"


def _build_drop(table_name: str, names: Sequence[str]) -> Composable:
    drops = SQL(", ").join(compose_sql(t"DROP COLUMN {name:i}") for name in names)
    return compose_sql(t"ALTER TABLE {SQL(table_name)} {drops}")


def _report_remaining(error: BaseException, message: str) -> None:
    """Append `message` to `error`, or log it if `error` is not a database or dbscan_db error.

    An InputError becomes an Error, since InputError guarantees that nothing was changed.
    """
    try:
        with translate_errors():
            raise error
    except Error as cause:
        raise Error(f"{cause} {message}") from error
    except BaseException:
        log.warning(message)


class OutputColumns(Output):
    """The validated output columns of a run, which stay locked until the session ends."""

    def __init__(
        self, session: Session, source: ResolvedTable, job: str | None, predicted_by: str | None = None
    ) -> None:
        super().__init__(session, source, job, predicted_by)
        self.table = table = source.table
        self._added_columns: _AddedColumns | None = None
        if table.kind not in "rp" or not table.stored:
            kind = _READ_ONLY_KINDS.get(table.kind, "a foreign table, in whole or in part")
            raise InputError(
                f"{table} is {kind} and cannot take a label column; write to a table with `into`."
            )
        if table.has_update_rule:
            raise InputError(
                f"A rule rewrites the updates of {table}, so labels could be misdirected; write to a table with `into`."
            )
        self.names = {
            holds: resolve_column_name(name, table.columns) for holds, name in self.options.columns.items()
        }
        self._content_by_column = {name: holds for holds, name in self.names.items()}
        """The kind of content of each output column. Several columns may have the same kind."""
        if len(self._content_by_column) < len(self.names):
            raise InputError("Two outputs name the same column; give each its own.")
        for name in self._content_by_column.keys() & SYSTEM_COLUMNS:
            raise InputError(f"{name} is the name of a system column; give the output another.")
        labels = self.names["labels"]
        self.name = f"{table}.{format_identifier(labels)}"
        if labels in table.columns:
            self.metadata = get_own_metadata(table, labels)
            self.restore_highest_id(table.columns[labels].comment)
        requested = set(self._content_by_column)
        self._include_dependent_columns()

        present = [name for name in self._content_by_column if name in table.columns]
        for name in present:
            self._check_compatible(table.columns[name])
        obstacles_query = (
            catalog.build_hierarchy_query("find_column_conflicts"),
            [table.name.oid, self._missing_columns],
        )
        updates = [build_update_lock(table.sql, name) for name in present]
        obstacles, *_ = self.lock_columns(table.name, self._content_by_column, obstacles_query, *updates)
        for name in present:
            if name in requested:
                self.acquire_output(table, self._build_metadata(name))
            else:
                self.check_not_input(table, name, has_metadata=True)
        if self._missing_columns:
            self._check_can_add(obstacles.fetchone())
        self._check_triggers()
        if stored := [holds for holds, name in self.names.items() if name in present]:
            self.set_labeled_query(self.select_labeled(table.sql, stored))

    def list_triggers(self) -> list[str]:
        """Return the update triggers that writing the output columns would fire."""
        return self.table.list_fired_triggers(UPDATE, self._content_by_column)

    def _include_dependent_columns(self) -> None:
        """Include the role and measure columns that earlier runs wrote for these labels, even if not requested."""
        for name, stored in get_column_metadata(self.table).items():
            holds = stored.holds.removeprefix(PREDICTED_PREFIX)
            if (
                self.is_owner_of(stored)
                and name not in self._content_by_column
                and holds in COLUMN_TYPES.keys() - {"labels"}
            ):
                self._content_by_column[name] = holds
                if holds in ("roles", *self.source.request.measures):
                    self.names.setdefault(holds, name)

    def _check_compatible(self, column: TableColumn) -> None:
        """Raise InputError if the existing `column` is a key or an input, or cannot store its content."""
        qualified_name, holds = f"{self.table}.{column}", self._content_by_column[column.name]
        keys = {name for index in self.table.indexes if index.is_primary for name in index.columns}
        if column.name in keys or column.name in {input_column.name for input_column in self.source.inputs}:
            raise InputError(
                f"{qualified_name} is a key or an input of this run, so it cannot be an output; name another column."
            )
        if (
            column.type not in _COMPATIBLE_TYPES[kind := COLUMN_TYPES[holds]]
            or column.generated
            or column.not_null
        ):
            raise InputError(
                f"{qualified_name} cannot hold {holds}, which need a plain {kind} column that allows NULL; name another."
            )

    def _check_can_add(self, obstacles: Any) -> None:
        """Raise InputError if the missing columns cannot be added. `obstacles` is the hierarchy query's row."""
        table = self.table
        if not table.owned:
            raise InputError(
                f"Only the owner of {table} can add a column; use `into`, or have the owner run: {self._add_ddl}"
            )
        if obstacles.parent:
            raise InputError(
                f"{table} is a partition and cannot have a column of its own; use `into`, or add it to {obstacles.parent}."
            )
        if obstacles.child:
            raise InputError(
                f"{obstacles.child} would become part of the new column of {table}; name another column."
            )
        self._check_unpublished(obstacles.publication)
        new_count = sum(self._get_draft_name(name) not in table.columns for name in self._missing_columns)
        if table.attribute_count + new_count > _MAX_TABLE_COLUMNS:
            raise InputError(
                f"{table} has used up PostgreSQL's {_MAX_TABLE_COLUMNS:,} columns, dropped ones included; use `into`."
            )

    @property
    def _add_ddl(self) -> str:
        additions = join_with_commas(self._build_add_column(name, name) for name in self._missing_columns)
        return f"ALTER TABLE {self.table} {additions.as_string()}"

    @property
    def _publication_query(self) -> BoundQuery:
        return catalog.build_hierarchy_query("find_column_conflicts"), [self.table.name.oid, []]

    def _check_unpublished(self, publication: str | None) -> None:
        if publication:
            raise build_publication_error(
                f"A new column of {self.table}", publication, self._add_ddl, "use `into`"
            )

    def _check_triggers(self) -> None:
        """Raise InputError if the write would fire a trigger without `fire_triggers`.

        Stored metadata counts as consent, since an earlier run was allowed to write the column.
        """
        if (triggers := self.list_triggers()) and not (self.metadata or self.options.fire_triggers):
            problem = (
                f"Writing {self.name} would fire the trigger {', '.join(map(format_identifier, triggers))} "
                "for every labeled row; write to a table with `into`, or add `fire_triggers`."
            )
            if not self.options.dry_run:
                raise InputError(problem)
            log.warning(problem)

    @property
    def _missing_columns(self) -> list[str]:
        return [name for name in self._content_by_column if name not in self.table.columns]

    def _build_metadata(self, name: str) -> OutputMetadata:
        metadata = self.create_metadata(self.table.name, name, self._content_by_column[name])
        if "roles" in self.names:
            metadata.options.setdefault("role_column", self.names["roles"])
        if metadata.holds == "labels":
            return replace(metadata, counts=self.counts)
        return metadata

    def _build_metadata_by_column(self, highest_id: int, *, complete: bool) -> dict[str, OutputMetadata]:
        return {
            name: replace(self._build_metadata(name), highest_id=highest_id, complete=complete)
            for name in self._content_by_column
        }

    def _build_comment_statements(
        self, metadata_by_column: Mapping[str, OutputMetadata], *, force: bool = False
    ) -> list[Composable]:
        """Build a COMMENT for each column whose metadata differs in more than its counts, or for all with `force`.

        Only a table's owner can comment on it, so other roles get no statements.
        """
        statements: list[Composable] = []
        for name, metadata in metadata_by_column.items() if self.table.owned else ():
            comment = self.table.columns[name].comment if name in self.table.columns else None
            stored, text = parse_metadata(comment), Literal(metadata.merge_into_comment(comment))
            with_stored_counts = replace(metadata, counts=stored.counts if stored else None)
            if force or with_stored_counts.merge_into_comment(comment) != comment:
                statements.append(compose_sql(t"COMMENT ON COLUMN {self.table.sql}.{name:i} IS {text}"))
        return statements

    def _build_add_column(self, name: str, physical_name: str) -> Composable:
        return compose_sql(t"ADD COLUMN {physical_name:i} {SQL(COLUMN_TYPES[self._content_by_column[name]])}")

    def add_missing_columns(self) -> None:
        """Add the missing columns under their final names, and commit if the table was altered."""
        if self._add_columns({name: name for name in self._missing_columns}):
            self.session.commit()

    def _get_draft_name(self, name: str) -> str:
        return (
            "dbscan_db_draft_"
            + hashlib.sha256(f"{self._content_by_column[name]} {name}".encode()).hexdigest()[:8]
        )

    def _add_columns(self, physical_names: Mapping[str, str]) -> bool:
        """Add columns, and drop the drafts of interrupted runs. If this returns True, commit immediately.

        `physical_names` maps each output column to the name to create: its final name or its draft's.
        If the run fails before it publishes the labels, the columns are dropped.
        """
        session, table = self.session, self.table
        new = {
            name: physical_name
            for name, physical_name in physical_names.items()
            if physical_name not in table.columns
        }
        abandoned = [
            name for name in table.columns if name not in physical_names.values() and self._is_abandoned(name)
        ]
        if not new and not abandoned:
            self._register_cleanup(list(physical_names.values()))
            return False
        changes: list[Composable] = [compose_sql(t"DROP COLUMN IF EXISTS {name:i}") for name in abandoned]
        changes += [self._build_add_column(name, physical_name) for name, physical_name in new.items()]
        incomplete = self._build_metadata_by_column(self.highest_id, complete=False)
        metadata_by_column = {
            physical_name: incomplete[name]
            if physical_name == name
            else OutputMetadata(
                str(table), physical_name, _DRAFT, str(table), {"column": name}, complete=False
            )
            for name, physical_name in new.items()
        }
        statements = [
            compose_sql(t"ALTER TABLE {table.sql} {join_with_commas(changes)}"),
            *self._build_comment_statements(metadata_by_column),
        ]
        session.commit(wait=False)
        with translate_missing_objects(self.name):
            results = run_ddl_with_retries(
                session,
                table.sql,
                *statements,
                *build_describe_queries(session, table.name),
                self._publication_query,
            )
        if results:
            if new:
                self._check_unpublished(results[-1].fetchone().publication)
            self._accept_description(
                catalog.parse_table_description(iter(results[len(statements) :])),
                ignored_columns=metadata_by_column,
            )
        elif new:
            raise Error(
                f"Another transaction keeps {table} in use, so no column can be added; "
                "run again when it has ended, or use `into`."
            )
        self._register_cleanup(list(physical_names.values()))
        return True

    def _register_cleanup(self, names: list[str]) -> None:
        if names and not self.session.in_callers_transaction:  # where a savepoint undoes the whole run
            self._added_columns = _AddedColumns(self.session, self.table, names)
            self.session.exit_stack.enter_context(self._added_columns.drop_on_failure())

    def _keep_added_columns(self) -> None:
        if self._added_columns:
            self._added_columns.cancel_cleanup()

    def _is_abandoned(self, name: str) -> bool:
        """Return whether the column `name` is a draft that no other run is filling."""
        metadata = parse_metadata(self.table.columns[name].comment)
        if not (metadata and (metadata.holds, metadata.column) == (_DRAFT, name) and self.table.owned):
            return False
        target_name = metadata.options["column"]
        return target_name in self._content_by_column or self.session.try_lock(
            format_lock_name(self.table.name, target_name)
        )

    @property
    def _watched_columns(self) -> list[str]:
        return [*(column.name for column in self.source.inputs), *self._content_by_column]

    def _lock_table(self, *preceding: Composable, for_comment: bool = False) -> None:
        """Run `preceding` and take the table locks. Call this before locking any row, to avoid a deadlock."""
        comment_locks = [build_comment_lock(self.table.sql)] if for_comment and self.table.owned else []
        self._accept_description(
            self._describe_table(
                *preceding, *comment_locks, build_update_lock(self.table.sql, self.names["labels"])
            )
        )

    def _describe_table(self, *preceding: Query) -> Table:
        """Run `preceding`, which may lock the table, and return the table's current description."""
        with translate_missing_objects(self.name):
            (current,) = lookup_tables(self.session, self.table.name, preceding=preceding)
        assert isinstance(current, Table)  # it is locked
        return current

    def _accept_description(self, current: Table | TableName, ignored_columns: Collection[str] = ()) -> None:
        """Replace `table` with `current`, or raise if the watched columns or the triggers have changed."""
        check_unchanged(
            self.table, current, [name for name in self._watched_columns if name not in ignored_columns]
        )
        assert isinstance(current, Table)
        self.table = current
        self._check_triggers()

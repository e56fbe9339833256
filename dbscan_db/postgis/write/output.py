"""Rules that all outputs share: acquiring one, and checking that it is unchanged before the write."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import psycopg
from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.errors import BusyError, Error, InputError
from dbscan_db.postgis.catalog import Table, get_own_metadata
from dbscan_db.postgis.connect.executor import BoundQuery
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.connect.transport import QueryResult
from dbscan_db.postgis.metadata import (
    PREDICTED_PREFIX,
    OutputMetadata,
    get_filter_kind,
    get_recorded_options,
    parse_metadata,
)
from dbscan_db.postgis.names import TableName, format_identifier
from dbscan_db.postgis.read.filters import would_replace_other_rows
from dbscan_db.postgis.read.labeled import LabelReader
from dbscan_db.postgis.read.relation import Relation
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.statements import compose_sql, join_with_and, join_with_commas, load_statement
from dbscan_db.postgis.write.copy_in import LabelRows
from dbscan_db.progress import log

PublishHook = Callable[[Session], None]


class OutputLocks:
    """The checks on what a run may write, and the advisory locks that exclude other runs until the session ends."""

    def __init__(self, session: Session, source: ResolvedTable, job: str | None = None) -> None:
        self.session, self.source, self.job = session, source, job
        self.options = source.request.output
        self.match = self.options.match
        """How clusters are matched to their previous ids: the option, or else the stored value."""
        self.dropped: list[str] = []
        """The tables that publishing drops and recreates."""

    def lock_columns(
        self, table: TableName, columns: Collection[str | None], *queries: BoundQuery
    ) -> Sequence[QueryResult]:
        """Lock `columns` of `table`, where None is the whole table, and return the results of `queries`.

        Raise BusyError if another run holds one of the locks.
        """
        # A dry run writes nothing, so it takes no locks.
        columns = () if self.options.dry_run else columns
        results = self.session.execute_batch(
            *(self.session.build_lock_query(format_lock_name(table, c)) for c in columns), *queries
        )
        for column, result in zip(columns, results, strict=False):
            if not result.fetchone()[0]:
                output_name = f"{table}.{column}" if column else table
                raise BusyError(f"Another run is writing {output_name}; run again when it has finished.")
        return results[len(columns) :]

    def create_metadata(self, table: TableName, column: str | None, holds: str) -> OutputMetadata:
        """Create this run's metadata for `column`, or for `table` if it is None. `holds` is the kind of content."""
        source = self.source
        options = get_recorded_options(source.request) | {"key": [column.name for column in source.key]}
        if source.space.geometry:
            options["geom"] = source.space.geometry.column.name
        return OutputMetadata(
            str(table),
            column,
            holds,
            str(source.table),
            options,
            job=self.job,
            match=self.match,
            filter_kind=get_filter_kind(source.request.rows.where),
        )

    def acquire_output(self, table: Table, expected: OutputMetadata) -> OutputMetadata | None:
        """Return the stored metadata of the existing column or table that `expected` describes.

        Raise InputError if it holds user data or another clustering, unless `overwrite` is set.
        """
        output_name, stored = expected.qualified_name, get_own_metadata(table, expected.column)
        stale = (
            stored
            and not table.owned
            and (stored.source, stored.options) != (expected.source, expected.options)
        )
        self.check_not_input(table, expected.column, has_metadata=bool(stored))
        if self.options.overwrite:
            if stale and expected.holds == "labels":
                log.warning(
                    f"Only its owner can update the metadata of {output_name}, so predict and report will still see the "
                    "earlier options; have the owner rerun this, or remove the comment."
                )
            return stored
        problem = (
            self._find_conflict(stored, expected) if stored else self._find_user_data(table, expected.column)
        )
        if stored and not problem and self._has_other_filter(table, stored, expected):
            problem = "was made under another `where`, or most of its rows no longer pass this one"
        if problem or stale:
            problem = problem or "is marked with other options, which only its owner can update"
            raise InputError(
                f"{output_name} {problem}; write somewhere else, or add `overwrite` to replace it."
            )
        if not stored and not table.owned and not self.job and expected.holds == "labels":
            log.warning(
                f"Only its owner can mark {output_name} as ours, so a rerun by this role will need `overwrite`."
            )
        return stored

    def _find_conflict(self, stored: OutputMetadata, expected: OutputMetadata) -> str | None:
        """Describe why the `stored` output cannot be replaced by the `expected` one, or return None."""
        if stored.job and stored.job != expected.job:
            return f"is the output of the job {stored.job}"
        if (stored.holds, stored.source) != (expected.holds, expected.source):
            return f"holds the {stored.holds} of {stored.source}"
        # A job may change its own filter.
        if (
            not stored.job
            and not self._is_appending_to(stored)
            and stored.options.get("where") != expected.options.get("where")
        ):
            return "was made under another `where`"
        return None

    def _has_other_filter(self, table: Table, stored: OutputMetadata, expected: OutputMetadata) -> bool:
        """Return whether the stored labels cover other rows than this run's `where` selects."""
        if stored.job or self._is_appending_to(stored) or "where" not in stored.options:
            return False
        if expected.filter_kind == "rolling" and stored.filter_kind != "fixed":
            return False  # a time window may have moved past every labeled row
        return would_replace_other_rows(self.session, self.source, table, expected)

    def _is_appending_to(self, stored: OutputMetadata) -> bool:
        """Return whether the rows outside this run's filter keep the values that `stored` describes."""
        return False

    def _find_user_data(self, table: Table, name: str | None) -> str | None:
        """Describe the evidence that the application uses the column `name`, or `table` if None, or return None."""
        column = table.columns[name] if name else None
        filled = compose_sql(t"{column.sql} IS NOT NULL") if column else SQL("true")
        if self.session.fetch_one(compose_sql(t"SELECT true FROM {table.sql} WHERE {filled} LIMIT 1")):
            return "holds data that dbscan_db has not marked as its own"
        if (
            column
            and (column.comment or column.default or column.constrained)
            and not parse_metadata(column.comment)
        ):
            return "has a comment, a default or a constraint, so it seems to be the application's own"
        return None

    def check_not_input(self, table: Table, column: str | None, *, has_metadata: bool) -> None:
        """Raise InputError if the run's SQL expressions read `column`, or `table` if None, even with `overwrite`."""
        source = self.source
        generated = [input_column.sql for input_column in source.inputs if input_column.generated]
        if not (source.request.rows.where or source.predicate or source.aggregates or generated):
            return
        view = Identifier("pg_temp", "dbscan_db_inputs")
        parts = {"where": source.where, "predicate": source.predicate or SQL("true")}
        aggregates = [
            compose_sql(t"(SELECT {aggregate.value} FROM {source.table.sql})")
            for aggregate in source.aggregates
        ]
        inputs = join_with_commas([SQL("NULL"), *generated, *aggregates])
        try:
            _, result = self.session.execute_atomically(
                load_statement(
                    "write.create_inputs_view", view=view, table=source.table.sql, inputs=inputs, **parts
                ),
                (load_statement("write.find_dependency"), [view.as_string(), table.name.oid, column]),
                keep=False,
            )
        except psycopg.errors.ReadOnlySqlTransaction, psycopg.errors.InsufficientPrivilege:
            if self.options.dry_run:  # as on a replica, where nothing can be replaced
                return
            raise
        dependency = result.fetchone()
        # Whole-row references and many views include an existing output column without using it.
        if dependency.direct or (dependency.indirect and not has_metadata):
            output_name = f"{table}.{format_identifier(column)}" if column else table
            raise InputError(
                f"{output_name} is read by `where`, `predicate`, `aggregate` or a generated column, "
                "so it cannot be an output; write somewhere else."
            )


class Output(OutputLocks, LabelReader, ABC):
    """A destination for labels. With `predicted_by`, they are predictions from the clustering of that name."""

    name: str

    def __init__(
        self, session: Session, source: ResolvedTable, job: str | None, predicted_by: str | None = None
    ) -> None:
        super().__init__(session, source, job)
        self.predicted_by = predicted_by
        self.metadata: OutputMetadata | None = None
        """The stored metadata, if it was written for this output."""
        self.labeled_query = None
        self.highest_id = 0
        self.counts: dict[str, int] | None = None
        """The row count of each role in the labels to be published."""
        self._former_name: str | None = None

    @abstractmethod
    def list_triggers(self) -> list[str]:
        """Return the names of the triggers that a write would fire."""

    def add_missing_columns(self) -> None:
        """Add the columns that `publish` would add, for callers that need them earlier. This may commit."""

    @abstractmethod
    def publish_changes(
        self,
        snapshot: Relation,
        changes: LabelRows,
        highest_id: int,
        locks: Sequence[Composable],
        hooks: Sequence[PublishHook],
    ) -> None:
        """Write `changes` so that readers see them all at once, and commit.

        `hooks` run in the same transaction. Their `locks` are taken first, so that no row is locked during that wait.
        """

    def create_metadata(self, table: TableName, column: str | None, holds: str) -> OutputMetadata:
        """Create the metadata, including the predicting clustering and the label output that it belongs to."""
        metadata = super().create_metadata(
            table, column, (PREDICTED_PREFIX if self.predicted_by else "") + holds
        )
        if self.predicted_by:
            metadata.options["clustering"] = self.predicted_by
        return metadata if holds == "labels" else replace(metadata, labels=self.name)

    def is_owner_of(self, stored: OutputMetadata) -> bool:
        """Return whether the roles, measure or summary that `stored` describes belong to these labels."""
        if stored.labels:
            return stored.labels in (self.name, self._former_name)
        return bool(self.metadata and self.metadata.is_same_clustering(stored))

    def _find_conflict(self, stored: OutputMetadata, expected: OutputMetadata) -> str | None:
        problem = super()._find_conflict(stored, expected)
        if not problem and expected.labels and not self.is_owner_of(stored):
            return f"belongs to the labels in {stored.labels}" if stored.labels else "belongs to other labels"
        return problem

    def _is_appending_to(self, stored: OutputMetadata) -> bool:
        clustering = self.predicted_by
        return (
            bool(clustering)
            and stored.holds.startswith(PREDICTED_PREFIX)
            and stored.options.get("clustering", clustering) == clustering
        )

    def restore_highest_id(self, comment: str | None) -> None:
        """Continue the id sequence that `comment` records, even if the labels were renamed or copied."""
        if (stored := parse_metadata(comment)) and stored.holds == "labels":
            self.highest_id, self._former_name = stored.highest_id, stored.qualified_name
            self.match = self.match or stored.match

    def set_labeled_query(self, labeled: Composable) -> None:
        """Set `labeled_query`, which selects the rows that a write may clear."""
        if self.metadata and self._is_appending_to(self.metadata) and self.source.request.rows.where:
            parts = {"key": self.key, "source": self.source.table.sql, "where": self.source.where}
            same_key = join_with_and(compose_sql(t"o.{name} = r.{name}") for name in self.source.key_names)
            labeled = load_statement("write.omit_filtered_rows", labeled=labeled, same_key=same_key, **parts)
        self.labeled_query = labeled


def build_key_join(key: Sequence[str]) -> Composable:
    """Build the join condition between a table row t, with the columns `key`, and a changed row s."""
    return join_with_and(compose_sql(t"t.{name:i} = s.{f'__k{k}':i}") for k, name in enumerate(key))


def format_lock_name(table: TableName, column: str | None) -> str:
    """Return the name of the advisory lock on `column`, or on `table` if it is None."""
    return repr((table.schema, table.name, column))


def check_unchanged(before: Table | TableName, current: Table | TableName, columns: Collection[str]) -> None:
    """Raise Error unless `current` has the same storage, `columns` and metadata as `before`.

    DDL that waited behind the read runs just before the write, so call this under the write's locks.
    """
    if isinstance(before, Table) and isinstance(current, Table):
        # A new partition replaces no existing row.
        unchanged = set(before.files) <= set(current.files) and _get_table_state(
            before, columns
        ) == _get_table_state(current, columns)
    else:
        unchanged = before == current
    if not unchanged:
        raise _build_changed_error(str(before))


def _get_table_state(table: Table, columns: Collection[str]) -> list[object]:
    """Return the properties of `table` and its `columns` that must not change between the read and the write."""
    watched_columns = [table.columns.get(name) for name in columns]
    return [
        (table.hides_rows, table.has_update_rule, table.inherited, parse_metadata(table.comment)),
        *(
            column and (column.number, column.declared, parse_metadata(column.comment))
            for column in watched_columns
        ),
    ]


@contextmanager
def translate_missing_objects(output_name: str) -> Iterator[None]:
    """Raise Error if a statement in the block fails because a table or column was dropped or added since the read."""
    errors = psycopg.errors
    try:
        yield
    except (errors.UndefinedTable, errors.UndefinedColumn, errors.DuplicateColumn) as error:
        raise _build_changed_error(f"A table that writing {output_name} needs") from error


def _build_changed_error(subject: str) -> Error:
    return Error(f"{subject} was reloaded or altered after it was read, so nothing was written; run again.")


def build_trigger_error(output_name: str) -> Error:
    """Build the error for a write to `output_name` that a trigger or rule canceled or altered."""
    return Error(
        f"A trigger or rule on {output_name} canceled or altered the write, so it was undone; "
        "let it pass changes to the labels, or write to a new table with `into`."
    )

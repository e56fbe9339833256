"""A job's outputs: their locks, its own copy of their metadata, and the choice of its geometry column.

Anyone who documents a table can replace a comment, and only the table's owner can write one. So each run
saves a copy of the metadata with the job, with the identity of the column or table that it describes.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.clustering.pipeline import ClusterRun
from dbscan_db.engine.request import Request
from dbscan_db.jobs import hot_spots
from dbscan_db.jobs.store import Job
from dbscan_db.postgis.catalog import SPATIAL_TYPES, Table, describe_table
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.metadata import OutputMetadata, parse_metadata
from dbscan_db.postgis.names import TableName
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.read.times import upgrade_time_eps
from dbscan_db.postgis.statements import compose_sql, load_statement
from dbscan_db.postgis.write.column import ColumnOutput
from dbscan_db.postgis.write.locks import TABLE_LOCK_TIMEOUT, build_comment_lock
from dbscan_db.postgis.write.output import Output, OutputLocks
from dbscan_db.postgis.write.table import TableOutput
from dbscan_db.progress import log
lazy from dbscan_db.analysis.hotspots.options import HotSpotOptions
lazy from dbscan_db.api.results import lock_hotspot_table
lazy from dbscan_db.writers.table import TableTarget


class JobLocks(OutputLocks):
    """Output checks that also accept the job's saved metadata, where its role cannot write a comment."""

    def __init__(
        self, session: Session, source: ResolvedTable, job: str, saved_metadata: Mapping[str, OutputMetadata]
    ) -> None:
        self._saved_metadata = saved_metadata
        self.unowned: list[tuple[Table, OutputMetadata]] = []
        """The acquired columns and tables that this role cannot comment on, with their new metadata."""
        super().__init__(session, source, job)

    def acquire_output(self, table: Table, new_metadata: OutputMetadata) -> OutputMetadata | None:
        """Return the output's previous metadata: the job's copy, if this role does not own `table`."""
        if table.owned:
            return super().acquire_output(table, new_metadata)
        self.unowned.append((table, new_metadata))
        saved_metadata = self._saved_metadata.get(new_metadata.qualified_name)
        if not saved_metadata or (saved_metadata.holds, saved_metadata.source) != (
            new_metadata.holds,
            new_metadata.source,
        ):
            return super().acquire_output(table, new_metadata)
        self.check_not_input(table, new_metadata.column, has_metadata=True)
        return saved_metadata


class JobOutput(JobLocks, Output):
    """A job's destination for labels."""

    def restore_highest_id(self, comment: str | None) -> None:
        """Continue the cluster ids from the job's saved metadata, or else from `comment`."""
        saved_metadata = self._saved_metadata.get(self.name)
        if saved_metadata:
            self.metadata = saved_metadata
        super().restore_highest_id(saved_metadata.merge_into_comment(None) if saved_metadata else comment)


class _JobColumnOutput(JobOutput, ColumnOutput):
    """A job's label columns in the source table."""


class _JobTableOutput(JobOutput, TableOutput):
    """A job's `into` table."""


class PreparedRun(NamedTuple):
    """A job's resolved source and locked outputs, before any row is read."""

    locks: JobLocks
    output_name: str
    task: ClusterRun | tuple[TableTarget, HotSpotOptions]
    """The clustering, or the arguments of `write_hotspot_table`."""

    @property
    def geometry_name(self) -> str | None:
        """The name of the geometry column that the run reads, if it reads one."""
        geometry = self.locks.source.space.geometry
        return geometry.column.name if geometry else None


def prepare_run(
    session: Session, name: str, table: Any, options: dict[str, Any], job: Job | None
) -> PreparedRun:
    """Restore the outputs' comments, resolve `table` and lock the outputs. `job` is None for a new job."""
    saved_metadata = restore_metadata(session, job) if job else {}
    source_table = describe_table(session, table)
    if job and job.source == str(source_table):
        options = _select_geometry(options, source_table, job, saved_metadata)
        if all(options.get(name) == job.options.get(name) for name in ("time", "time_eps")):
            options = upgrade_time_eps(options, source_table)
    if options.get("hotspots"):
        request, hotspot_options = hot_spots.parse_stored_options(session, options)
        target = lock_hotspot_table(
            session,
            source_table,
            request,
            hotspot_options,
            lambda session, source, schema: TableTarget(
                session, source, schema, JobLocks(session, source, name, saved_metadata)
            ),
        )
        assert isinstance(target.locks, JobLocks)
        return PreparedRun(target.locks, str(target.table), (target, hotspot_options))
    request = Request.from_options(**options)
    output_class = _JobTableOutput if request.output.into else _JobColumnOutput
    run = ClusterRun(
        session,
        source_table,
        request,
        create_output=lambda source: output_class(session, source, name, saved_metadata),
    )
    assert isinstance(run.output, JobLocks)
    return PreparedRun(run.output, run.output.name, run)


def _select_geometry(
    options: dict[str, Any], table: Table, job: Job, saved_metadata: Mapping[str, OutputMetadata]
) -> dict[str, Any]:
    """Set `geom` to the job's column if `table` has several. A sole column needs no name, so it may be renamed."""
    candidates = [name for name, column in table.columns.items() if column.type in SPATIAL_TYPES]
    # A job from schema 0002 may have the name only in its metadata.
    geom = job.geom or (
        saved_metadata[job.output].options.get("geom") if job.output in saved_metadata else None
    )
    if len(candidates) < 2 or geom not in candidates or options.get("geom") or options.get("features"):
        return options
    return options | {"geom": geom}


def restore_metadata(session: Session, job: Job) -> dict[str, OutputMetadata]:
    """Return the metadata of the outputs that are still as the job left them, by name.

    Where a comment has lost it and this role can comment, write it back and commit.
    """
    outputs = _find_saved_outputs(session, job)
    if tables := {(row.schema, row.table) for row, _ in outputs if _needs_comment(row)}:
        with session.override_settings(lock_timeout=TABLE_LOCK_TIMEOUT):
            session.execute_batch(*(build_comment_lock(Identifier(*table)) for table in sorted(tables)))
            outputs = _find_saved_outputs(session, job)  # no comment can change under these locks
            for row, metadata in outputs:
                if _needs_comment(row):
                    session.execute(build_comment_statement(row, metadata))
                    log.info(f"Restored the metadata in the comment on {metadata.qualified_name}.")
        session.commit()
    return {metadata.qualified_name: metadata for _, metadata in outputs}


def _needs_comment(row: Any) -> bool:
    return bool(row.owned and parse_metadata(row.comment) is None)


def _find_saved_outputs(session: Session, job: Job) -> list[tuple[Any, OutputMetadata]]:
    """Return the job's saved outputs, except those that were replaced or that another run has written since."""
    return [
        (row, metadata)
        for row in session.execute(load_statement("jobs.select_saved_outputs"), [job.id]).fetchall()
        if (metadata := parse_metadata(row.metadata))
        and (metadata.table, metadata.column) == (str(TableName(row.schema, row.table, None)), row.column)
        and parse_metadata(row.comment) in (None, parse_metadata(row.comment_metadata))
        and (row.is_same_object or _is_empty_column(session, row))
    ]


def _is_empty_column(session: Session, row: Any) -> bool:
    """Return whether the output is an all-NULL column, as in a rebuilt table, so that overwriting it loses nothing."""
    if not row.column:
        return False
    table = Identifier(row.schema, row.table)
    return not session.fetch_one(
        compose_sql(t"SELECT true FROM {table} WHERE {row.column:i} IS NOT NULL LIMIT 1")
    )


def save_metadata(job: Job, run: PreparedRun, highest_id: int) -> None:
    """Save the metadata of the outputs that `run` has written, and drop the job's `overwrite`."""
    session = run.locks.session
    outputs = [
        (row.schema, row.table, metadata, parse_metadata(row.comment))
        for row, metadata in find_commented_outputs(session, job.name)
        if run.output_name in (metadata.qualified_name, metadata.labels)
    ]
    for table, metadata in run.locks.unowned:
        comment = table.columns[metadata.column].comment if metadata.column else table.comment
        outputs.append(
            (
                table.name.schema,
                table.name.name,
                replace(metadata, highest_id=highest_id),
                parse_metadata(comment),
            )
        )
    entries = [
        {
            "schema": schema,
            "table": table_name,
            "column": metadata.column,
            "metadata": metadata.merge_into_comment(None),
            "comment_metadata": comment_metadata and comment_metadata.merge_into_comment(None),
        }
        for schema, table_name, metadata, comment_metadata in outputs
    ]
    session.execute(load_statement("jobs.save_outputs"), [job.id, json.dumps(entries), run.geometry_name])


def release_outputs(session: Session, job: Job) -> None:
    """Remove the job's name from its outputs' metadata, which makes them the outputs of a plain run."""
    restore_metadata(session, job)
    with session.override_settings(lock_timeout=TABLE_LOCK_TIMEOUT):
        for row, metadata in find_commented_outputs(session, job.name):
            session.execute(build_comment_statement(row, replace(metadata, job=None)))


def find_commented_outputs(session: Session, name: str) -> list[tuple[Any, OutputMetadata]]:
    """Find this role's columns and tables whose comments say that the job `name` wrote them."""
    rows = session.execute(
        load_statement("jobs.select_commented_outputs"), [json.dumps({"job": name}, ensure_ascii=False)[1:-1]]
    )
    return [
        (row, metadata) for row in rows if (metadata := parse_metadata(row.comment)) and metadata.job == name
    ]


def build_comment_statement(row: Any, metadata: OutputMetadata) -> Composable:
    """Build the COMMENT statement that merges `metadata` into the comment of the table or column in `row`."""
    object_type = SQL("COLUMN" if row.column else "TABLE")
    name = Identifier(*filter(None, [row.schema, row.table, row.column]))
    return compose_sql(t"COMMENT ON {object_type} {name} IS {metadata.merge_into_comment(row.comment):l}")

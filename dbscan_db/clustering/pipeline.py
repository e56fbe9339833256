"""The pipeline shared by cluster, jobs and predict: resolve, cluster, assign ids, publish."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from dbscan_db.engine import ids, memory
from dbscan_db.engine.advice import warn_about_origin, warn_about_result
from dbscan_db.engine.kernels.jit import FloatArray
from dbscan_db.engine.problem import find_clusters
from dbscan_db.engine.request import Request
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.read.range_queries import build_problem, choose_strategy
from dbscan_db.postgis.read.relation import Relation
from dbscan_db.postgis.read.resolve import ResolvedTable, resolve_table
from dbscan_db.postgis.read.snapshot import Snapshot, open_snapshot
from dbscan_db.postgis.tiles.bounded import cluster_in_tiles
from dbscan_db.postgis.write.column import ColumnOutput
from dbscan_db.postgis.write.id_matching import OutlineMatcher, resolve_match
from dbscan_db.postgis.write.output import Output, PublishHook
from dbscan_db.postgis.write.pending import PendingWrite, describe_distance
from dbscan_db.postgis.write.table import TableOutput
from dbscan_db.progress import track_step
from dbscan_db.result import Result
lazy from dbscan_db.postgis.tiles.distributed import cluster_on_dask
lazy from dbscan_db.postgis.write.summary import SummaryOutput


class ClusterRun:
    """One clustering of a table, from resolving the source to publishing the labels."""

    def __init__(
        self,
        session: Session,
        table: Any,
        request: Request,
        *,
        job: str | None = None,
        create_output: Callable[[ResolvedTable], Output] | None = None,
    ) -> None:
        """Resolve the source table and lock the outputs. The locks are released when `session` closes.

        `table` may be a `ResolvedTable` already. `create_output` replaces the column or table output.
        """
        self.timings: dict[str, float] = {}
        self._phase_start = time.perf_counter()
        self._warnings: list[str] = []
        self.session, self.request = session, request
        self.source = source = (
            table if isinstance(table, ResolvedTable) else resolve_table(session, table, request)
        )
        self.strategy = choose_strategy(source)
        output_class = TableOutput if request.output.into else ColumnOutput
        self.output = create_output(source) if create_output else output_class(session, source, job)
        self.summary: SummaryOutput | None = None
        if request.output.summary:
            self.summary = SummaryOutput(self.output)
        resolve_match(self.output, self.summary)
        self._matcher = OutlineMatcher.create(self.output, self.summary)
        self._publish_summary: PublishHook | None = None
        self.record_timing("resolve")

    def compute_labels(self) -> tuple[Snapshot, PendingWrite]:
        """Cluster one snapshot and assign cluster ids. A summary can still read the snapshot afterward."""
        session, source, output = self.session, self.source, self.output
        budget_bytes = memory.get_memory_budget(self.request)
        if self.request.execution.scheduler is not None:
            snapshot, pending = cluster_on_dask(session, source, output)
        else:
            uses_index = self.strategy == "index"
            with open_snapshot(
                session,
                source,
                needs_range_queries=uses_index,
                labeled_query=output.labeled_query,
                writes=not output.options.dry_run,
            ) as snapshot:
                uses_tiles = not (uses_index or self.request.in_memory_option)
                if not uses_tiles:
                    subject = self.request.in_memory_option or "The index strategy"
                    row_bytes = memory.estimate_bytes_per_row(self.request, source.space, self.strategy)
                    memory.require_memory(subject, snapshot.row_count * row_bytes, budget_bytes)
                stitched = cluster_in_tiles(snapshot, output, budget_bytes) if uses_tiles else None
                pending, axes = (stitched, ()) if stitched else self._cluster_in_memory(snapshot)
                if (geometry := source.space.geometry) and geometry.points_only:
                    axes = axes or [*snapshot.sample.T]
                    self._warnings = warn_about_origin(self.request, source.space, axes, str(geometry.column))
        self.record_timing("find")
        if self._matcher and output.match == "location":
            self._stage_summary(snapshot, pending)
            pending = self._matcher.renumber_by_location(pending)
            self.record_timing("match")
        return snapshot, pending

    def publish_labels(
        self,
        snapshot: Relation,
        pending: PendingWrite,
        last: PublishHook | None = None,
        *,
        advice: bool = True,
    ) -> Result:
        """Write `pending` and the summary, unless this is a dry run, and return the result.

        Call this after the snapshot's `with` block, while its transaction is still open. `last` runs in the
        transaction that publishes the labels. `advice` enables warnings about unsuitable options.
        """
        request, output = self.request, self.output
        # An incremental repair may touch no cluster.
        summary = None if pending.cluster_ids == [] else self.summary
        triggers = output.list_triggers() if pending.written else []
        if summary and self._matcher and output.match is None:
            self._stage_summary(snapshot, pending)
            self._matcher.check_carried_ids(pending)
            self.record_timing("match")
        if not request.output.dry_run:
            hooks = [last] if last else []
            if summary:
                hooks.insert(0, self._stage_summary(snapshot, pending))
                if output.match == "location":  # no id is issued twice, even if a reload drops the labels
                    summary.highest_id = pending.highest_id
            output.counts = dict(zip(ids.ROLES, map(int, pending.roles), strict=True))
            with track_step(f"Writing {pending.written:,} rows"):
                output.publish_changes(
                    snapshot, pending.changes, pending.highest_id, summary.locks if summary else [], hooks
                )
            self.record_timing("write")
        core, border, noise, skipped = pending.roles
        warnings = []
        if advice:
            warnings = self._warnings + warn_about_result(request, pending.clusters, core + border, noise)
        return Result(
            database=self.session.name,
            table=str(self.source.table),
            output=output.name,
            rows=sum(pending.roles),
            clusters=pending.clusters,
            core=core,
            border=border,
            noise=noise,
            skipped=skipped,
            written=pending.written,
            strategy=pending.strategy,
            seconds=sum(self.timings.values()),
            distance=pending.distance,
            dry_run=request.output.dry_run,
            triggers=triggers,
            dropped=output.dropped,
            warnings=warnings,
            timings=self.timings,
            events=pending.events,
        )

    def record_timing(self, phase: str) -> None:
        """Record the seconds since the previous call as the duration of `phase`."""
        now = time.perf_counter()
        self.timings[phase], self._phase_start = now - self._phase_start, now

    def _stage_summary(self, snapshot: Relation, pending: PendingWrite) -> PublishHook:
        """Compute the summary's rows, unless that is done. Return the function that publishes them."""
        assert self.summary
        if self._publish_summary is None:
            self._publish_summary = self.summary.stage_summary(snapshot, pending.labels, pending.cluster_ids)
            self.record_timing("summary")
        return self._publish_summary

    def _cluster_in_memory(self, snapshot: Snapshot) -> tuple[PendingWrite, Sequence[FloatArray]]:
        """Cluster `snapshot` in memory.

        Return the pending write and the coordinate arrays, which are empty for the index strategy.
        """
        output, method = self.output, self.request.method
        problem = build_problem(snapshot, strategy=self.strategy)
        partition = find_clusters(problem, self.request)
        previous = output.read_labels(snapshot)
        labels, assignment = ids.assign_labels(
            problem.rows, partition, output.measures, previous, output.highest_id
        )
        strategy = self.strategy if method.uses_range_queries else method.name
        distance = describe_distance(snapshot, problem.rows.axes)
        pending = PendingWrite.from_labels(labels, previous, assignment, output, strategy, distance)
        return pending, problem.rows.axes

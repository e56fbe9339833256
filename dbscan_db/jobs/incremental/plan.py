"""An incremental job's run: the choice between a repair and a full run, and the labels that a repair yields."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
import psycopg
from psycopg.sql import SQL, Composable, Identifier, Literal

from dbscan_db.clustering.pipeline import ClusterRun
from dbscan_db.engine import ids
from dbscan_db.engine.ids import BORDER, CORE, NO_ROLE, NOISE, ROLES, IdAssignment, Overlaps
from dbscan_db.engine.kernels.jit import BoolArray, IntArray
from dbscan_db.jobs.incremental.eligibility import FullRunRequiredError, require_repairable_inputs
from dbscan_db.jobs.incremental.region import (
    READ_ROW_MICROSECONDS,
    STORE_ROW_MICROSECONDS,
    SUMMARIZE_ROW_MICROSECONDS,
    RegionReader,
    RepairBudget,
)
from dbscan_db.jobs.incremental.repair import Repair, RepairResult
from dbscan_db.jobs.incremental.tracking import (
    IncrementalState,
    TableInUseError,
    Tracking,
    build_invalidation,
    remove_triggers,
)
from dbscan_db.jobs.store import Job
from dbscan_db.postgis.connect.executor import BoundQuery
from dbscan_db.postgis.packed import build_id_array
from dbscan_db.postgis.read.relation import ALL_ROWS, Relation
from dbscan_db.postgis.statements import compose_sql, load_statement
from dbscan_db.postgis.write.copy_in import InMemoryLabels, KeyedLabels, StagedLabels
from dbscan_db.postgis.write.output import Output
from dbscan_db.postgis.write.pending import PendingWrite
from dbscan_db.progress import track_step
from dbscan_db.result import Events

# A new PROJ or collation library leaves no trace in the catalog.
MAX_BASELINE_AGE = timedelta(days=7)
ALWAYS_COUNT_BYTES = 16 * 2**20  # a larger table's rows are counted by the first run in each hour


class _Renumbering:
    """The id assignment for a repair's clusters, which are numbered from 0.

    The rows of a previous cluster that the repair did not review belong to that cluster's successor.
    """

    def __init__(self, region: RegionReader, repaired: RepairResult) -> None:
        self._region, self._previous_labels = region, repaired.labels
        cluster_numbers = ids.sort_unique(np.r_[repaired.cluster[repaired.cluster >= 0], repaired.successors])
        cluster = np.where(repaired.cluster < 0, -1, np.searchsorted(cluster_numbers, repaired.cluster))
        self._successors, self._cluster_count = (
            np.searchsorted(cluster_numbers, repaired.successors),
            len(cluster_numbers),
        )
        self._decisions, insert = region.declare_temp_table(
            "decisions",
            index=compose_sql(t"({region.tracking.parts['keys']})"),
            decided=region.select_by_ids(repaired.rows.ids),
            clusters=build_id_array(cluster),
            roles=build_id_array(np.select([repaired.core, cluster >= 0], [CORE, BORDER], NOISE)),
            changed=build_id_array((repaired.rows.role == NO_ROLE).astype(np.int64)),
            logged=region.logged,
            past=region.load_statement("previous_label_join"),
        )
        sizes = SQL("(SELECT * FROM {} WHERE __label = ANY ({}) ORDER BY __label)").format(
            region.tracking.names.sizes, build_id_array(self._previous_labels)
        )
        (self._row_clusters, self._row_labels), (size,) = region.fetch_arrays(
            (self._decisions, ["__cluster", "__was"]), (sizes, ["__size"]), setup=[insert]
        )
        indices, known = ids.locate_ids(self._previous_labels, self._row_labels[self._row_labels > 0])
        if len(size) != len(self._previous_labels) or not known.all():
            raise FullRunRequiredError("the log does not match the last run")
        self._unreviewed_counts = size - np.bincount(indices, minlength=len(size))

    def build_pending_write(self, previous: PendingWrite) -> tuple[Relation, PendingWrite, Identifier]:
        """Return the rows that a summary needs, `previous` updated by the repair, and the table of relabeled rows."""
        region, output = self._region, self._region.tracking.output
        cluster_labels, assignment = self._assign_ids(output.highest_id)
        is_renumbered = cluster_labels[self._successors] != self._previous_labels
        region.budget.charge(STORE_ROW_MICROSECONDS * self._unreviewed_counts[is_renumbered].sum())
        relabeled, relabel = region.declare_temp_table(
            "relabeled_rows",
            rows=self._select_with_unreviewed(is_renumbered),
            labels=build_id_array(cluster_labels),
            role_names=Literal(list(ROLES)),
        )
        assert output.labeled_query
        changes, compare = region.declare_temp_table(
            "output_changes",
            relabeled=relabeled,
            labeled=output.labeled_query,
            has_roles=Literal(output.has_roles),
        )
        (label, role, old_label, old_role), (written,) = region.fetch_arrays(
            (relabeled, ["__now", "__now_role", "__was", "__was_role"]),
            (changes, ["__label"]),
            setup=[relabel, compose_sql(t"ANALYZE {relabeled} (__role)"), compare],
        )
        role_deltas = np.bincount(role, minlength=5) - np.bincount(old_role, minlength=5)
        affected_labels = np.setdiff1d(np.r_[label, old_label], 0)
        pending = previous._replace(
            roles=(previous.roles + role_deltas[1:]).tolist(),
            clusters=previous.clusters - len(self._previous_labels) + len(assignment.ids),
            highest_id=assignment.highest_id,
            events=assignment.events,
            changes=KeyedLabels(changes, len(written)) if len(written) else InMemoryLabels(),
            written=len(written),
            cluster_ids=affected_labels.tolist(),
        )
        select = region.select_by_ids(np.empty(0, np.int64))
        if output.options.summary and len(affected_labels):
            region.budget.charge(
                SUMMARIZE_ROW_MICROSECONDS
                * self._unreviewed_counts[np.isin(cluster_labels[self._successors], affected_labels)].sum()
            )
            # As in any relation, an integer key is its own id.
            rank = compose_sql(t"row_number() OVER (ORDER BY {region.source.key_order})")
            row_id = SQL("__k0::int8") if region.source.key_bytes else rank
            members, insert = region.declare_temp_table(
                "members", id=row_id, labels=build_id_array(affected_labels), relabeled=relabeled
            )
            region.fetch_arrays(setup=[insert, compose_sql(t"ANALYZE {members} (__id, __label)")])
            select = region.load_statement("member_rows", members=members, rows=region.source.select)
            pending = pending._replace(
                labels=StagedLabels(compose_sql(t"SELECT __id, __label, __role FROM {members}"))
            )
        rows = Relation.from_subquery(
            region.session,
            region.source,
            select,
            row_count=sum(pending.roles),
            size_bytes=region.source.table.size,
        )
        return rows, pending, relabeled

    def _assign_ids(self, highest_id: int) -> tuple[IntArray, IdAssignment]:
        """Return each new cluster's label, which is 0 below `min_cluster_size`, and the id assignment."""
        old, new = np.r_[self._row_labels, self._previous_labels], np.r_[self._row_clusters, self._successors]
        row_counts = np.r_[np.ones_like(self._row_labels), self._unreviewed_counts]
        sizes = np.bincount(new + 1, row_counts, self._cluster_count + 1)[1:]
        present, min_cluster_size = (
            np.flatnonzero(sizes),
            self._region.source.request.clusters.min_cluster_size,
        )
        retained = np.flatnonzero(
            ids.rank_clusters(present, self._cluster_count, sizes, min_cluster_size)[0] >= 0
        )
        overlaps = ids.count_overlaps(
            old, np.where((row_counts > 0) & np.isin(new, retained), new, -1), self._cluster_count, row_counts
        )
        retained = self._order_clusters(retained, overlaps)
        rank, cluster_labels = np.zeros((2, self._cluster_count), np.int64)
        rank[retained] = np.arange(len(retained))
        assignment = ids.assign_ids(
            overlaps._replace(new=rank[overlaps.new]), len(retained), self._previous_labels, highest_id
        )
        cluster_labels[retained] = assignment.ids
        return cluster_labels, assignment

    def _order_clusters(self, retained: IntArray, overlaps: Overlaps) -> IntArray:
        """Order `retained` by smallest core key, but only where that affects the ids, since it reads whole clusters."""
        unambiguous = overlaps.new[
            _is_unique_maximum(overlaps.old, overlaps.row_counts)
            & _is_unique_maximum(overlaps.new, overlaps.row_counts)
        ]
        ambiguous = np.setdiff1d(retained, unambiguous)
        if len(ambiguous) < 2:
            return retained
        region, selected = self._region, np.isin(self._successors, ambiguous)
        region.budget.charge(READ_ROW_MICROSECONDS * self._unreviewed_counts[selected].sum())
        rows = region.load_statement(
            "clusters_by_first_core",
            rows=self._select_with_unreviewed(selected),
            clusters=build_id_array(ambiguous),
        )
        return np.r_[unambiguous, region.fetch_arrays((rows, ["__cluster"]))[0][0]]

    def _select_with_unreviewed(self, selected: BoolArray) -> Composable:
        """Build a subquery for the reviewed rows and the remaining rows of the `selected` previous clusters."""
        earlier, successors = (
            build_id_array(self._previous_labels[selected]),
            build_id_array(self._successors[selected]),
        )
        return self._region.load_statement(
            "decisions_with_unreviewed", decisions=self._decisions, earlier=earlier, successors=successors
        )


def _is_unique_maximum(cluster: IntArray, row_counts: IntArray) -> BoolArray:
    """Return whether each overlap has more rows than every other overlap of its `cluster`."""
    indices = np.unique(cluster, return_inverse=True)[1]
    maxima = np.zeros(len(row_counts), np.int64)
    np.maximum.at(maxima, indices, row_counts)
    is_maximum = row_counts == maxima[indices]
    return is_maximum & (np.bincount(indices[is_maximum], minlength=len(row_counts))[indices] == 1)


class RunPlan(NamedTuple):
    """The labels to publish, and why they came from a full run if they did."""

    snapshot: Relation
    pending: PendingWrite
    why_full: str | None = None
    build_final_statements: Callable[[], list[BoundQuery]] = list
    """Called once the labels are written. Returns the statements that commit with them."""


def plan_run(job: Job, run: ClusterRun, *, full: bool) -> RunPlan:
    """Compute the labels as `ClusterRun.compute_labels` does, by a repair if that is both correct and faster.

    This also installs the tracking triggers, or removes them if the job cannot be repaired.
    """
    session, source, output = run.session, run.source, run.output
    try:
        inputs = require_repairable_inputs(output)
    except FullRunRequiredError as error:
        session.execute(build_invalidation(job.id))
        with suppress(TableInUseError):  # the log is capped, and the next run tries again
            remove_triggers(session, job.id)
        return RunPlan(*run.compute_labels(), str(error))

    tracking, start = Tracking(job.id, output, inputs), time.perf_counter()
    session.commit(repeatable=True, then=[compose_sql(t"LOCK TABLE {source.table.sql} IN ACCESS SHARE MODE")])
    round_trip_seconds = time.perf_counter() - start
    baseline, reason = tracking.read_baseline(MAX_BASELINE_AGE)
    if reason:
        session.commit()
        output.add_missing_columns()  # the triggers name the label columns
        if tracking.install_triggers():
            return _plan_full_run(tracking, run, reason, rebuild_state=True)
        reason += f", and other transactions keep {source.table} from taking the triggers"
        return RunPlan(*run.compute_labels(), reason)
    try:
        if full:
            raise FullRunRequiredError("it was asked for")
        _require_intact_outputs(run, baseline)
        run_plan = _plan_repair(tracking, baseline, round_trip_seconds)
    except FullRunRequiredError as error:
        return _plan_full_run(tracking, run, str(error), rebuild_state=baseline.stale)
    except (psycopg.DataError, psycopg.InternalError, psycopg.ProgrammingError) as error:
        # For example, a predicate fails on a deleted row version. A full run raises any real error again.
        return _plan_full_run(
            tracking, run, f"the repair failed ({error.diag.message_primary})", rebuild_state=True
        )
    if not _row_count_matches(job, output, baseline.now, sum(run_plan.pending.roles)):
        return _plan_full_run(
            tracking, run, "the log does not account for the table's rows", rebuild_state=True
        )
    run.record_timing("find")
    return run_plan


def _row_count_matches(job: Job, output: Output, now: datetime, row_count: int) -> bool:
    """Return whether the table has `row_count` rows, which checks the log independently of the triggers.

    A large table is counted at most once an hour, and is assumed to match in between.
    """
    source, last_started_at = output.source, job.last_started_at
    if (
        source.table.size > ALWAYS_COUNT_BYTES
        and last_started_at
        and last_started_at.timestamp() // 3600 == now.timestamp() // 3600
    ):
        return True
    query = compose_sql(t"SELECT count(*) FROM {source.table.sql} WHERE {source.where}")
    return bool(output.session.fetch_one(query)[0] == row_count)


def _require_intact_outputs(run: ClusterRun, baseline: Any) -> None:
    """Raise FullRunRequiredError if `baseline` is stale, or an output is not as the last run left it."""
    output, summary = run.output, run.summary
    if baseline.stale:
        raise FullRunRequiredError(f"the last full run was over {MAX_BASELINE_AGE.days} days ago")
    if not output.metadata or output.metadata.job != output.job:
        raise FullRunRequiredError("something else wrote the output")
    if not output.metadata.complete:
        raise FullRunRequiredError("the last run left the output incomplete")
    if summary and (not summary.continues or summary.count_clusters() != baseline.clusters):
        raise FullRunRequiredError("the summary must be made anew")


def _plan_repair(tracking: Tracking, baseline: Any, round_trip_seconds: float) -> RunPlan:
    """Repair the labels around the logged changes. Raise FullRunRequiredError if that exceeds the budget."""
    highest_id = tracking.output.highest_id
    options = tracking.source.request.clusters
    previous = PendingWrite(
        "incremental",
        baseline.distance,
        baseline.roles,
        baseline.clusters,
        highest_id,
        Events(),
        InMemoryLabels(),
        0,
    )
    if not tracking.log_entry_count:
        source = tracking.source
        return RunPlan(
            Relation.from_subquery(tracking.session, source, source.build_scan(ALL_ROWS)),
            previous._replace(cluster_ids=[]),
        )
    region = RegionReader(
        tracking,
        RepairBudget(tracking.source, sum(previous.roles), tracking.log_entry_count, round_trip_seconds),
    )
    with track_step("Repairing the clusters"):
        minimum_size = (options.min_cluster_size or 1) > 1
        repair = Repair(region, borders=not options.no_borders, minimum_size=minimum_size)
        snapshot, pending, relabeled = _Renumbering(
            region, repair.relabel_rows(*region.read_changes())
        ).build_pending_write(previous)
    update_baseline = (
        load_statement("incremental.update_baseline"),
        [tracking.job_id, pending.roles, pending.clusters],
    )
    final_statements: list[BoundQuery] = [
        *IncrementalState(tracking).build_store_statements(relabeled),
        update_baseline,
        tracking.load_statement("tracking.clear_log"),
    ]
    return RunPlan(snapshot, pending, None, lambda: final_statements)


def _plan_full_run(tracking: Tracking, run: ClusterRun, reason: str, *, rebuild_state: bool) -> RunPlan:
    """Cluster all rows and store the state now, while no row is locked. It becomes valid when the labels commit."""
    session, state = tracking.session, IncrementalState(tracking)
    snapshot, pending = run.compute_labels()
    with track_step("Storing the core flags"):
        session.execute_batch(
            build_invalidation(tracking.job_id), tracking.load_statement("tracking.log_concurrent_inserts")
        )
        refreshed = not rebuild_state and state.refresh(snapshot, pending, tracking.log_entry_count)
        stored = refreshed or state.rebuild(snapshot, pending)
    run.record_timing("state")

    def build_final_statements() -> list[BoundQuery]:
        facts = json.dumps(tracking.guard_output())
        values = [tracking.job_id, facts, list(pending.roles), pending.clusters, pending.distance]
        return [
            (load_statement("incremental.add_baseline"), values),
            tracking.load_statement("tracking.clear_log"),
        ]

    # A repair searches the table's own index, where longitudes past 180 are far from their neighbors.
    repairable = stored and snapshot.source.max_longitude == 180
    return RunPlan(snapshot, pending, reason, build_final_statements if repairable else list)

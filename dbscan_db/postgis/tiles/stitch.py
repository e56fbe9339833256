"""Stitching staged fragments into clusters. The client holds a few numbers per fragment, and no rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.engine import ids
from dbscan_db.engine.kernels import disjoint_set
from dbscan_db.engine.kernels.jit import IntArray
from dbscan_db.errors import Error
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.packed import PackedField, read_packed, unpack_fields
from dbscan_db.postgis.read.snapshot import Snapshot
from dbscan_db.postgis.statements import compose_sql, load_statement
from dbscan_db.postgis.write.copy_in import StagedLabels, build_null_columns, copy_labels
from dbscan_db.postgis.write.output import Output
from dbscan_db.postgis.write.pending import PendingWrite, Relabeling
from dbscan_db.progress import track_step


class StagingTables(NamedTuple):
    """The tables that tiles fill. __label holds a fragment number or, in `candidates`, the border's id."""

    rows: Identifier
    halo_cores: Identifier
    candidates: Identifier

    @classmethod
    def create(cls, session: Session, schema: str | None) -> StagingTables:
        """Create the tables: unlogged in `schema`, or temporary if it is None."""
        return cls(
            rows=_create_label_table(session, "rows", schema),
            halo_cores=_create_label_table(session, "halo_cores", schema),
            candidates=_create_label_table(session, "candidates", schema, ["distance"]),
        )

    def add_labels(self, session: Session, table: str, labels: ids.Labels) -> None:
        """Append `labels` to the table in the field named `table`."""
        if len(labels.ids):
            copy_labels(session, [labels], getattr(self, table), 8)


def _create_label_table(
    session: Session, name: str, schema: str | None = None, measures: Sequence[str] = ()
) -> Identifier:
    """Create an empty table of __id, __label, __role and `measures`: unlogged in `schema`, or else temporary."""
    select = compose_sql(t"SELECT 0::int8 AS __id, {build_null_columns(measures)}")
    if not schema:
        return session.create_temporary_table(name, select)
    table = Identifier(schema, f"staged_{name}")
    session.execute(compose_sql(t"CREATE UNLOGGED TABLE {table} AS {select} WITH NO DATA"))
    # With no policy, only its owner reads it, whatever the default privileges.
    session.execute(load_statement("write.enable_row_security", table=table))
    return table


def stitch_tiles(snapshot: Snapshot, output: Output, staging: StagingTables, distance: str) -> PendingWrite:
    """Merge the fragments in `staging` into clusters, assign stable ids, and stage the changed labels."""
    with track_step("Stitching"), snapshot.session.override_settings(work_mem="64MB"):
        return _stitch_fragments(snapshot, output, staging, distance)


def _stitch_fragments(
    snapshot: Snapshot, output: Output, staging: StagingTables, distance: str
) -> PendingWrite:
    session, tables = snapshot.session, staging._asdict()
    session.run_script(*(compose_sql(t"ANALYZE {table} (__id, __label)") for table in staging))
    session.execute(load_statement("tiles.assign_borders", **tables))

    def read_columns(name: str, *columns: str, **parts: Composable) -> Any:
        fields = {column: PackedField(Identifier(column), "int8") for column in columns}
        rows = compose_sql(t"({load_statement(name, **tables, **parts)}) r")
        return unpack_fields(
            fields, read_packed(lambda query: session.execute_atomically(query)[0].fetchall(), fields, rows)
        ).values()

    fragment, first_core, sizes, core_counts, skipped = read_columns(
        "tiles.select_fragments", "fragment", "first_core", "size", "cores", "skipped"
    )
    if sizes.sum() != snapshot.row_count:
        raise Error(
            f"The index found {sizes.sum():,} of {snapshot.row_count:,} rows; rebuild it with REINDEX and run again."
        )
    halo_fragment, home_fragment = read_columns("tiles.select_links", "halo_fragment", "home_fragment")
    fragments = ids.sort_unique(np.r_[fragment, halo_fragment])
    fragment_indices = np.searchsorted(fragments, fragment)
    min_cluster_size = snapshot.source.request.clusters.min_cluster_size
    cluster, cluster_count = _merge_fragments(
        fragments,
        halo_fragment,
        home_fragment,
        fragment_indices,
        first_core,
        sizes,
        core_counts,
        min_cluster_size,
    )

    previous = (
        snapshot.add_row_ids(output.labeled_query)
        if output.labeled_query
        else load_statement("tiles.no_labels")
    )
    old, overlap_fragment, shared_counts = read_columns(
        "tiles.count_overlaps", "old", "fragment", "shared", previous=previous
    )
    new = np.where(
        overlap_fragment > 0,
        cluster[np.searchsorted(fragments, overlap_fragment)] if len(fragments) else -1,
        -1,
    )
    numbering = ids.assign_ids(
        ids.count_overlaps(old, new, cluster_count, shared_counts),
        cluster_count,
        ids.sort_unique(old),
        output.highest_id,
    )

    is_clustered = cluster[fragment_indices] >= 0
    core, clustered, unusable = (
        int(core_counts[is_clustered].sum()),
        int(sizes[is_clustered].sum()),
        int(skipped.sum()),
    )
    roles = [core, clustered - core, snapshot.row_count - clustered - unusable, unusable]

    def apply_numbering(numbering: ids.IdAssignment) -> PendingWrite:
        with session.override_settings(work_mem="64MB"):
            labels = _stage_labels(session, staging, fragments, np.append(numbering.ids, 0)[cluster])
            changes, written = _stage_changes(snapshot, output, labels, previous)
        return PendingWrite(
            strategy="block",
            distance=distance,
            roles=roles,
            clusters=cluster_count,
            highest_id=numbering.highest_id,
            events=numbering.events,
            changes=changes,
            written=written,
            labels=labels,
            relabeling=Relabeling(numbering.ids, apply_numbering) if output.match == "location" else None,
        )

    return apply_numbering(numbering)


def _stage_labels(
    session: Session, staging: StagingTables, fragments: IntArray, cluster_ids: IntArray
) -> StagedLabels:
    """Return the label of every staged row. `cluster_ids` has each fragment's cluster id, or 0."""
    fragment_ids = _create_label_table(session, "fragment_ids")
    mapping = ids.Labels(
        fragments, cluster_ids, np.zeros(len(fragments), np.int8), np.empty((len(fragments), 0))
    )
    copy_labels(session, [mapping], fragment_ids, 8)
    session.execute(compose_sql(t"ANALYZE {fragment_ids}"))
    return StagedLabels(load_statement("tiles.select_labels", fragment_ids=fragment_ids, **staging._asdict()))


def _stage_changes(
    snapshot: Snapshot, output: Output, labels: StagedLabels, previous: Composable
) -> tuple[StagedLabels, int]:
    """Return the rows whose `labels` differ from `previous`, and their count."""
    if output.has_roles and not output.labeled_query:
        return labels, snapshot.row_count
    changed = _create_label_table(snapshot.session, "changed")
    role = SQL("OR l.__role IS DISTINCT FROM p.__role::text" if output.has_roles else "")
    query = load_statement(
        "tiles.stage_changes", changed=changed, labels=labels.select, previous=previous, or_role=role
    )
    return StagedLabels(compose_sql(t"TABLE {changed}")), snapshot.session.execute(query).rowcount


def _merge_fragments(
    fragments: IntArray,
    halo_fragment: IntArray,
    home_fragment: IntArray,
    fragment_indices: IntArray,
    first_core: IntArray,
    sizes: IntArray,
    core_counts: IntArray,
    min_cluster_size: int | None,
) -> tuple[IntArray, int]:
    """Union the linked fragments, and return each fragment's cluster number and the cluster count.

    Clusters are numbered in order of smallest core key. A fragment in no cluster gets -1.
    `first_core`, `sizes` and `core_counts` describe `fragments[fragment_indices]`.
    """
    parent = np.arange(len(fragments))
    disjoint_set.union_pairs(
        parent, np.searchsorted(fragments, halo_fragment), np.searchsorted(fragments, home_fragment)
    )
    disjoint_set.compress_paths(parent)
    by_key = fragment_indices[core_counts > 0][np.argsort(first_core[core_counts > 0])]
    cluster_sizes = np.bincount(parent[fragment_indices], sizes, len(fragments)) if min_cluster_size else None
    rank, cluster_count = ids.rank_clusters(parent[by_key], len(fragments), cluster_sizes, min_cluster_size)
    return rank[parent], cluster_count

"""The block strategy in bounded memory."""

from collections.abc import Sequence
from dataclasses import replace

from psycopg.sql import Identifier

from dbscan_db import progress
from dbscan_db.engine import memory
from dbscan_db.engine.ids import Labels
from dbscan_db.engine.kernels.jit import ThreadPool
from dbscan_db.engine.tiles import Tile
from dbscan_db.postgis.read.snapshot import Snapshot
from dbscan_db.postgis.statements import compose_sql, load_statement
from dbscan_db.postgis.tiles.stitch import StagingTables, stitch_tiles
from dbscan_db.postgis.tiles.tile import Tiling, cluster_tile, plan_tiles
from dbscan_db.postgis.write.output import Output
from dbscan_db.postgis.write.pending import PendingWrite, describe_distance

MAX_TILE_BYTES = 2 * 2**30  # a tile's rows must fit in a query result of 1 GB


def cluster_in_tiles(snapshot: Snapshot, output: Output, budget_bytes: int) -> PendingWrite | None:
    """Cluster `snapshot` tile by tile, or return None if all rows fit in `budget_bytes`."""
    source = snapshot.source
    # Stored shapes may be compressed, so only a scan tells their size unless they clearly fit.
    shape_bytes = 0 if source.space.points_only else 4 * memory.WKB_MEMORY_FACTOR * snapshot.size_bytes
    row_bytes = (
        snapshot.row_count * memory.estimate_bytes_per_row(source.request, source.space)
        + snapshot.key_memory_bytes
    )
    if row_bytes + shape_bytes <= budget_bytes:
        return None
    with snapshot.allow_writes():
        if not snapshot.can_copy:
            memory.require_memory(
                "Without temporary tables, a run", row_bytes + shape_bytes // 4, budget_bytes
            )
            return None
        if snapshot.keys:  # tiles find their rows by id
            snapshot.make_copy()
    tiling, tiles = plan_tiles(snapshot, min(budget_bytes // snapshot.threads.count, MAX_TILE_BYTES))
    if tiling.size_bytes <= budget_bytes:
        return None
    distance = describe_distance(snapshot)
    with snapshot.allow_writes():
        staging = StagingTables.create(snapshot.session, None)
        prepare_tiling(snapshot, tiling, staging)
        _cluster_locally(snapshot, tiling, tiles, staging)
        return stitch_tiles(snapshot, output, staging, distance)


def prepare_tiling(
    snapshot: Snapshot, tiling: Tiling, staging: StagingTables, schema: str | None = None
) -> None:
    """Stage the skipped rows, and copy the snapshot if it lacks the indexes that tiles need.

    Tiles are fetched by planar boxes. Shapes may also need range queries, and uncertain pairs are looked up
    by key. With `schema`, the copy is stored there so that other sessions can read it.
    """
    session, source, space = snapshot.session, snapshot.source, snapshot.source.space
    required_indexes = {"geometry"} | (
        {"geography"} if space.on_spheroid and not space.points_only else set()
    )
    if not snapshot.copy and (
        space.reprojected
        or not required_indexes <= snapshot.indexes
        or not source.table.has_key_index(source.key)
    ):
        snapshot.make_copy()
    if snapshot.copy and schema:
        shared_copy = Identifier(schema, "rows")
        session.execute(compose_sql(t"CREATE UNLOGGED TABLE {shared_copy} AS TABLE {snapshot.copy}"))
        session.execute(load_statement("write.enable_row_security", table=shared_copy))
        snapshot.use_copy(shared_copy)
    if snapshot.copy:
        snapshot.index_copy(required_indexes)
    snapshot.searchable = True
    if tiling.usable_count != snapshot.row_count:
        # Through a temporary table, the only kind that a read-only statement can fill.
        skipped = session.create_temporary_table("skipped", {"__id": "int8"})
        with snapshot.readers.begin_read_only(keep=True):
            session.execute(
                compose_sql(
                    t"INSERT INTO {skipped} SELECT __id FROM {snapshot.select_rows()} r WHERE __usable IS NOT TRUE"
                )
            )
        session.execute(
            compose_sql(t"INSERT INTO {staging.rows} SELECT __id, NULL, 'skipped' FROM {skipped}")
        )


def _cluster_locally(
    snapshot: Snapshot, tiling: Tiling, tiles: Sequence[Tile], staging: StagingTables
) -> None:
    """Cluster `tiles` in this process, each on one thread."""

    def stage_labels(table: str, labels: Labels) -> None:
        with snapshot.readers.acquire_connection(primary=True) as session:
            staging.add_labels(session, table, labels)

    single_threaded = replace(snapshot, threads=ThreadPool(1, snapshot.threads.check_canceled))
    with (
        snapshot.readers.begin_read_only(keep=True),
        progress.track_step(f"Clustering {len(tiles):,} tiles", len(tiles)) as advance,
    ):

        def process_tile(tile: Tile) -> None:
            with progress.use_listener(None):
                cluster_tile(single_threaded, tiling, tile, stage_labels)
            advance(1)

        snapshot.threads.map(process_tile, tiles)

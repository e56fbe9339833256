"""Tiles on Dask workers, which read PostGIS under the client's snapshot and stage their results."""

import hashlib
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import psycopg
from psycopg.sql import Composable, Identifier, Literal

from dbscan_db.engine import memory
from dbscan_db.engine.ids import Labels
from dbscan_db.engine.tiles import Tile
from dbscan_db.errors import Error, InputError, require_extra
from dbscan_db.options import RunOptions
from dbscan_db.postgis.connect.database import open_session
from dbscan_db.postgis.connect.session import SEMANTIC_SETTINGS, Session
from dbscan_db.postgis.read.readers import export_snapshot, import_snapshot
from dbscan_db.postgis.read.relation import Relation
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.read.snapshot import Snapshot, open_snapshot
from dbscan_db.postgis.statements import compose_sql, load_statement
from dbscan_db.postgis.tiles.bounded import MAX_TILE_BYTES, prepare_tiling
from dbscan_db.postgis.tiles.stitch import StagingTables, stitch_tiles
from dbscan_db.postgis.tiles.tile import Tiling, cluster_tile, plan_tiles
from dbscan_db.postgis.write.output import Output
from dbscan_db.postgis.write.pending import PendingWrite, describe_distance
from dbscan_db.progress import track_step

WORKER_TIMEOUT_SECONDS = 60.0  # how long the scheduler may have no workers


@dataclass(frozen=True, repr=False)
class TileTask:
    """The inputs of a worker's task. It holds the password, so it has no repr for Dask to log."""

    conninfo: str
    settings: dict[str, str]
    snapshot: str
    source: ResolvedTable
    rows: Composable
    indexes: set[str]
    tiling: Tiling
    staging: StagingTables
    schema: str


def cluster_on_dask(session: Session, source: ResolvedTable, output: Output) -> tuple[Snapshot, PendingWrite]:
    """Cluster `source` in tiles on the workers of `scheduler`, and return the snapshot and the pending write."""
    if session.in_callers_transaction or source.table.temporary:
        raise InputError("Workers cannot see into this session; commit first, or leave `scheduler` out.")
    with _open_client(source.request.execution.scheduler) as client:
        thread_count, capacity_bytes = _get_worker_capacity(client, source)
        schema = _create_scratch_schema(session, output)
        staging = StagingTables.create(session, schema)
        # Workers must see the same rows. Stitching must see their commits, so a summary needs a copy as well.
        needs_copy = bool(
            source.request.output.summary or not source.key_bytes or not source.is_shareable(session)
        )
        with open_snapshot(
            session, source, labeled_query=output.labeled_query, writes=True, force_copy=needs_copy
        ) as snapshot:
            bytes_per_tile = max(
                snapshot.row_count
                * memory.estimate_bytes_per_row(source.request, source.space)
                // (2 * thread_count),
                1,
            )
            tiling, tiles = plan_tiles(snapshot, min(capacity_bytes, bytes_per_tile + bytes_per_tile // 4))
            distance = describe_distance(snapshot)
        prepare_tiling(snapshot, tiling, staging, schema)
        if snapshot.copy:
            session.commit(repeatable=True)
        _run_tasks(client, session, _build_task(snapshot, tiling, staging, schema), tiles)
        session.commit()
        return snapshot, stitch_tiles(snapshot, output, staging, distance)


def run_tile(task: TileTask, tile: Tile) -> None:
    """Cluster `tile` on a worker. It stages its rows in one transaction, so a retry never duplicates them."""
    with open_session(task.conninfo) as session, suppress(psycopg.errors.UniqueViolation):
        import_snapshot(session, task.snapshot)
        with session.open_savepoint(), session.override_settings(**task.settings):
            session.execute(compose_sql(t"INSERT INTO {task.schema:i}.done VALUES ($1)"), [tile.number])
            rows = Relation.from_subquery(
                session, task.source, task.rows, indexes=task.indexes, searchable=True
            )

            def stage_labels(table: str, labels: Labels) -> None:
                with rows.allow_writes():
                    task.staging.add_labels(session, table, labels)

            with rows.begin_read_only():
                cluster_tile(rows, task.tiling, tile, stage_labels)


def _build_task(snapshot: Snapshot, tiling: Tiling, staging: StagingTables, schema: str) -> TileTask:
    """Export the snapshot, and collect what a worker needs to read it with the same role and settings."""
    session, source = snapshot.session, snapshot.source
    conninfo = session.client.build_conninfo(application_name=schema)
    settings = {
        name: session.fetch_one("SELECT current_setting($1)", [name])[0]
        for name in ("role", *SEMANTIC_SETTINGS)
    }
    # A Dask client cannot be pickled.
    picklable_source = replace(source, request=replace(source.request, execution=RunOptions()))
    return TileTask(
        conninfo,
        settings,
        export_snapshot(session),
        picklable_source,
        snapshot.select_rows(),
        snapshot.indexes,
        tiling,
        staging,
        schema,
    )


def _run_tasks(client: Any, session: Session, task: TileTask, tiles: Sequence[Tile]) -> None:
    """Submit a task for each tile and wait for all. Raise Error if one fails or all workers are lost."""
    run_token = secrets.token_hex(4)
    pending = {
        client.submit(run_tile, task, tile, key=f"dbscan_tile-{run_token}-{k}", retries=2)
        for k, tile in enumerate(tiles)
    }
    worker_seen_at = time.monotonic()
    try:
        with track_step(f"Clustering {len(tiles):,} tiles on Dask", len(tiles)) as advance:
            while pending:
                session.check_canceled()
                time.sleep(0.05)
                for done in [future for future in pending if future.done()]:
                    _check_future(done)
                    pending.remove(done)
                    advance(1)
                if client.nthreads():
                    worker_seen_at = time.monotonic()
                elif time.monotonic() - worker_seen_at > WORKER_TIMEOUT_SECONDS:
                    raise Error("The Dask scheduler has lost all its workers; start some and run again.")
    finally:
        client.cancel(list(pending))


def _check_future(future: Any) -> None:
    """Raise the exception of a failed `future`, as an Error."""
    try:
        future.result()
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"A tile failed on Dask ({type(error).__name__}: {error}); check that the workers have "
            "this version of dbscan_db and enough memory, and run again."
        ) from error


@contextmanager
def _open_client(scheduler: Any) -> Iterator[Any]:
    """Yield `scheduler` if it is a Dask client, or else a temporary client for that address."""
    with require_extra("dask"):
        from distributed import Client
    if isinstance(scheduler, Client):
        yield scheduler
        return
    try:
        client = Client(str(scheduler), timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {scheduler} ({error}); check `scheduler`."
        ) from error
    with client:
        yield client


def _get_worker_capacity(client: Any, source: ResolvedTable) -> tuple[int, int]:
    """Return the workers' total thread count, and the bytes that each thread may use for a tile."""
    try:
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise InputError("The Dask scheduler has no workers; start some with dask worker ADDRESS.") from None
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    # Dask pauses a worker at 80% of its limit.
    thread_budgets = [
        (int(0.7 * worker["memory_limit"]) - memory.BASELINE_BYTES) // worker["nthreads"]
        for worker in workers
        if worker["memory_limit"]
    ]
    if source.request.execution.memory:
        thread_budgets.append(
            memory.get_memory_budget(source.request) // max(worker["nthreads"] for worker in workers)
        )
    return sum(worker["nthreads"] for worker in workers), max(min([*thread_budgets, MAX_TILE_BYTES]), 2**22)


def _create_scratch_schema(session: Session, output: Output) -> str:
    """Create a schema that no other role can use, and return its name.

    The name derives from the output's, so a rerun drops the schema that a killed run left.
    """
    name_seed = secrets.token_hex() if output.options.dry_run else output.name
    name = f"dbscan_db_scratch_{hashlib.sha256(name_seed.encode()).hexdigest()[:12]}"
    parts = {"schema": Identifier(name), "name": Literal(name)}
    for cleanup in (
        load_statement("tiles.stop_workers", **parts),
        load_statement("tiles.drop_scratch", **parts),
    ):
        session.execute(cleanup)
        session.register_cleanup(cleanup)
    session.run_script(load_statement("tiles.create_scratch", **parts))
    return name

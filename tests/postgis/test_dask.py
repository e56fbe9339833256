"""A real scheduler with two worker processes, on loopback."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psycopg
import pytest
from distributed import Client, LocalCluster
from oracle import cluster_table, compute_expected_labels, fill_table
from psycopg.conninfo import conninfo_to_dict, make_conninfo

import dbscan_db
from dbscan_db import InputError
from dbscan_db.postgis.tiles import distributed

ORACLE_EXPRESSIONS = ("ST_DWithin(a.geom, b.geom, 2)", "ST_Distance(a.geom, b.geom)")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def table(conn):
    rng = random.Random(0)
    shapes = [(rng.randint(0, 45), rng.randint(0, 45)) for _ in range(600)] + [None]
    fill_table(conn, shapes, name=("text", [f"{k:04}" for k in range(601)]))
    return compute_expected_labels(conn, *ORACLE_EXPRESSIONS, min_points=4)


def list_scratch_schemas(conn):
    return conn.execute("SELECT nspname FROM pg_namespace WHERE nspname LIKE 'dbscan%'").fetchall()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"key": "name"},
        {"predicate": "a.name <> b.name"},
        {"where": "now() > '2000-01-01'", "summary": "s"},
    ],
)
def test_labels_match_oracle(conn, url, client, table, options):
    assert cluster_table(conn, url, eps=2, scheduler=client, **options) == table
    assert dbscan_db.cluster(url, "t", eps=2, into="labels", scheduler=client, **options).written == 0
    assert list_scratch_schemas(conn) == []


def test_ids_are_matched_by_location(conn, url, client, table):
    options = {"eps": 2, "scheduler": client, "into": "o", "summary": "s"}
    query = "SELECT ST_AsText(geom), cluster_id FROM t JOIN o USING (id) WHERE role = 'core' ORDER BY 1"
    dbscan_db.cluster(url, "t", **options)
    before = conn.execute(query).fetchall()
    conn.execute("UPDATE t SET id = -id; UPDATE t SET id = id + 602")
    dbscan_db.cluster(url, "t", **options, match="location")
    assert conn.execute(query).fetchall() == before
    assert list_scratch_schemas(conn) == []


def test_cli_clusters_on_scheduler(conn, cli, client, table):
    process = cli("cluster", "t", "--eps", "2", "--scheduler", client.scheduler.address, "--json")
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["skipped"] == 1
    assert dict(conn.execute("SELECT id, cluster_id FROM t").fetchall()) == {
        k: v[0] for k, v in table.items()
    }


def test_run_survives_killed_worker_and_concurrent_update(conn, url, client, table, monkeypatch):
    """The workers wait at a lock. Meanwhile one is killed, and every row is moved."""
    run_tasks = distributed._run_tasks
    with psycopg.connect(url) as lock_holder, ThreadPoolExecutor() as pool:

        def lock_then_run(client, session, task, tiles):
            lock_holder.execute(f"LOCK {task.schema}.staged_halo_cores")
            run_tasks(client, session, task, tiles)

        monkeypatch.setattr(distributed, "_run_tasks", lock_then_run)
        future = pool.submit(dbscan_db.cluster, url, "t", eps=2, into="o", scheduler=client)
        blocked_sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'"
        while conn.execute(blocked_sql).fetchone()[0] < 2:
            assert not future.done(), future.result()
        conn.execute("UPDATE t SET geom = ST_Point(0, 0, 32632)")
        os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
        lock_holder.commit()
        future.result()
    assert {key: tuple(rest) for key, *rest in conn.execute("TABLE o")} == table
    client.wait_for_workers(2)


def test_repeated_tile_is_staged_once(conn, url, client, table, monkeypatch):
    run_tasks = distributed._run_tasks
    monkeypatch.setattr(
        distributed,
        "_run_tasks",
        lambda client, session, task, tiles: run_tasks(client, session, task, tiles * 2),
    )
    assert cluster_table(conn, url, eps=2, scheduler=client) == table


def test_failure_logs_no_password(conn, url, client, table, monkeypatch):
    password = conninfo_to_dict(url).get("password", "not-to-be-seen")
    run_tasks = distributed._run_tasks

    def run_with_invalid_staging(client, session, task, tiles):
        run_tasks(
            client, session, replace(task, staging=task.staging._replace(rows=task.staging.candidates)), tiles
        )

    monkeypatch.setattr(distributed, "_run_tasks", run_with_invalid_staging)
    with pytest.raises(dbscan_db.Error) as failure:
        dbscan_db.cluster(make_conninfo(url, password=password), "t", eps=2, scheduler=client)
    logs = str([client.get_worker_logs(), client.get_scheduler_logs(), client.get_events(), failure.value])
    assert "dbscan_tile" in logs
    assert password not in logs
    assert list_scratch_schemas(conn) == []


def test_index_strategy_and_open_transaction_are_rejected(conn, client, table):
    with pytest.raises(InputError, match="Only the block strategy"):
        dbscan_db.cluster(conn, "t", eps=2, strategy="index", scheduler=client)
    with conn.transaction(), pytest.raises(InputError, match="commit first"):
        dbscan_db.cluster(conn, "t", eps=2, scheduler=client)


def test_default_privileges_do_not_expose_the_scratch_tables(
    conn, url, client, table, as_new_role, monkeypatch
):
    role, connection = as_new_role()
    for kind in ("SCHEMAS", "TABLES"):
        conn.execute(f"ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO {role}")
    stitch, has_rows = distributed.stitch_tiles, []

    def count_then_stitch(*arguments):
        ((schema,),) = list_scratch_schemas(conn)
        for name in ("rows", "staged_rows"):
            query = f"SELECT count(*) > 0 FROM {schema}.{name}"
            has_rows.append([session.execute(query).fetchone()[0] for session in (conn, connection)])
        return stitch(*arguments)

    monkeypatch.setattr(distributed, "stitch_tiles", count_then_stitch)
    dbscan_db.cluster(url, "t", eps=2, key="name", into="labels", scheduler=client)
    assert has_rows == [[True, False]] * 2

"""Runs through PgBouncer in transaction mode, where each transaction may get another backend."""

import os
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import live
import psycopg
import pytest
from live import FAR, NEAR, NEW, OLD, fetch_value, hold_transaction, start_run, wait_for_blocked_backend
from oracle import read_column
from psycopg import pq

import dbscan_db
from dbscan_db import BusyError, Error

pytestmark = pytest.mark.system


def get_popen_user_options(host):
    """Return Popen's user options: PgBouncer cannot run as root, and the socket may admit only its owner."""
    if os.geteuid():
        return {}
    socket = next(Path(host).glob(".s.PGSQL.*"), None) if host.startswith("/") else None
    return {"user": socket.stat().st_uid, "group": socket.stat().st_gid} if socket else {"user": "nobody"}


@pytest.fixture
def pooled(url, conn):
    """A connection string for `url` through three round-robin backends. Teardown checks that they are clean."""
    info = conn.info
    login = f"host={info.host} port={info.port} dbname={info.dbname} user={info.user}"
    with TemporaryDirectory(prefix="dbscan") as socket_directory:
        os.chmod(socket_directory, 0o777)
        settings = Path(socket_directory, "pgbouncer.ini")
        settings.write_text(
            f"[databases]\ngis = {login} {info.password and f'password={info.password}'}\n"
            f"[pgbouncer]\nunix_socket_dir = {socket_directory}\nauth_type = any\npool_mode = transaction\n"
            "default_pool_size = 3\nserver_round_robin = 1\n"
        )
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        with subprocess.Popen([program, "--quiet", settings], **get_popen_user_options(info.host)) as process:
            try:
                address = f"host={socket_directory} port=6432 dbname=gis user={info.user}"
                # Its socket exists a moment before it listens there.
                live.wait_until(lambda: pq.PGconn.ping(address.encode()) == pq.Ping.OK)
                with hold_transaction(address, "SELECT"), hold_transaction(address, "SELECT") as second:
                    second.commit()
                yield address
                live.wait_until(
                    lambda: (
                        not fetch_value(conn, f"SELECT count(*) {live.PRODUCT_BACKENDS} AND state <> 'idle'")
                    )
                )
                assert not fetch_value(
                    conn, f"SELECT count(*) FROM pg_locks WHERE pid IN (SELECT pid {live.PRODUCT_BACKENDS})"
                )
                assert not fetch_value(conn, "SELECT count(*) FROM pg_class WHERE relname LIKE 'dbscan_db%'")
            finally:
                process.kill()


@pytest.mark.parametrize(
    "options", [{"workers": 8}, {"into": "labels"}, {"strategy": "index", "where": "now() IS NOT NULL"}]
)
def test_clustering_works_through_pgbouncer(conn, pooled, options):
    live.create_table(conn)
    for eps_options, labels in [(NEAR, OLD), (FAR, NEW)]:
        dbscan_db.cluster(pooled, "t", **eps_options, **options)
        assert read_column(conn, table=options.get("into", "t")) == labels


def test_locked_rows_are_written_on_the_same_backend(url, conn, pooled):
    live.run_clustering(conn)
    with hold_transaction(url, "UPDATE t SET geom = geom WHERE id = 5"):
        run = start_run(pooled, **FAR)
        live.wait_for_labels(conn, [1, 1, 1, 1, 2, 1, 1])
        with closing(psycopg.connect(pooled, autocommit=True)) as other:
            for _ in range(4):
                with pytest.raises(BusyError):
                    dbscan_db.cluster(other, "t", **NEAR)
    run.result()
    assert read_column(conn) == NEW


@pytest.mark.parametrize("stop", ["kill", "timeout"])
def test_stopped_run_releases_its_output_lock(url, conn, pooled, stop):
    live.run_clustering(conn)
    live.block_at_row(conn)
    with hold_transaction(url):
        if stop == "kill":
            with live.start_command(pooled, FAR):
                backend = wait_for_blocked_backend(conn)
            live.wait_until(
                lambda: not fetch_value(conn, f"SELECT true {live.PRODUCT_BACKENDS} AND pid = {backend}")
            )
        else:
            with pytest.raises(Error, match="`timeout`"):
                dbscan_db.cluster(pooled, "t", timeout="0.5s", **FAR)
    assert read_column(conn) == OLD
    dbscan_db.cluster(pooled, "t", **FAR)
    assert read_column(conn) == NEW

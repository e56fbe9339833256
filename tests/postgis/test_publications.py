"""No output stops a subscriber, and the DDL in each error message resolves the error."""

from contextlib import closing

import live
import psycopg
import pytest
from live import FAR, NEAR, NEW, OLD
from oracle import read_column

import dbscan_db
from dbscan_db import InputError
from dbscan_db.clustering.pipeline import ClusterRun
from dbscan_db.embedded import temporary_server


@pytest.fixture(scope="module")
def server():
    settings = {"wal_level": "logical", "fsync": "off", "wal_retrieve_retry_interval": "50ms"}
    with temporary_server(settings=settings | {"wal_writer_delay": "10ms"}) as server:
        yield server


@pytest.fixture(params=["ALL TABLES", "TABLES IN SCHEMA public"])
def replicated(request, server):
    """Connections to a database whose table t is published, and to its subscriber."""
    names = [f"{side}{request.param_index}" for side in ("origin", "copy")]
    with psycopg.connect(server.url, autocommit=True) as admin:
        for name in names:
            admin.execute(f"CREATE DATABASE {name}")
    publisher, subscriber = (psycopg.connect(server.url, dbname=name, autocommit=True) for name in names)
    with closing(publisher), closing(subscriber):
        for side in (publisher, subscriber):
            side.execute("CREATE EXTENSION postgis")
            live.create_table(side)
        publisher.execute(f"CREATE PUBLICATION p FOR {request.param}")
        # Within one server, CREATE SUBSCRIPTION would wait for itself if it made the slot.
        publisher.execute(f"SELECT pg_create_logical_replication_slot('{names[1]}', 'pgoutput')")
        conninfo = psycopg.sql.quote(psycopg.conninfo.make_conninfo(server.url, dbname=names[0]))
        subscriber.execute(
            f"CREATE SUBSCRIPTION {names[1]} CONNECTION {conninfo} PUBLICATION p "
            "WITH (create_slot = false, copy_data = false)"
        )
        yield publisher, subscriber


def test_replication_continues_after_suggested_ddl(replicated):
    publisher, subscriber = replicated
    for output in [{"into": "labels"}, {"into": "labels", "summary": "s"}, {}]:
        before = live.dump_database(publisher)
        with pytest.raises(InputError, match=r"publication p.*on each subscriber and then here") as refusal:
            dbscan_db.cluster(publisher, "t", **NEAR, **output)
        assert live.dump_database(publisher) == before
        for side in (subscriber, publisher):
            side.execute(str(refusal.value).rpartition(": ")[2])
        dbscan_db.cluster(publisher, "t", **NEAR, **output)
    assert read_column(publisher, table="labels") == OLD
    dbscan_db.cluster(publisher, "t", into="labels", summary="s", **FAR)
    dbscan_db.cluster(publisher, "t", **FAR)
    live.wait_for_labels(subscriber, NEW)


def test_a_schema_that_is_not_published_takes_new_tables(conn):
    live.create_table(conn)
    conn.execute("CREATE SCHEMA apart; CREATE PUBLICATION p FOR TABLES IN SCHEMA public, TABLE t")
    dbscan_db.cluster(conn, "t", into="apart.labels", summary="apart.s", **NEAR)
    assert read_column(conn, table="apart.labels") == OLD


def test_a_column_list_leaves_a_new_column_unpublished(conn, cli):
    if conn.info.server_version < 150000:
        pytest.skip("Column lists are new in PostgreSQL 15.")
    live.create_table(conn)
    conn.execute("CREATE PUBLICATION listed FOR TABLE t (id, geom); CREATE PUBLICATION whole FOR TABLE t")
    live.assert_refused(conn, "publication whole")
    conn.execute("DROP PUBLICATION whole")
    result = cli("cluster", "t", *live.format_flags(NEAR))
    assert result.returncode == 0, result.stderr
    assert read_column(conn) == OLD
    assert live.fetch_value(conn, "SELECT attnames::text FROM pg_publication_tables") == "{id,geom}"


@pytest.mark.parametrize("output", [{}, {"into": "labels"}])
def test_a_publication_created_after_the_read_stops_the_run(url, conn, monkeypatch, output):
    live.create_table(conn)
    before, publish = live.dump_database(conn), ClusterRun.publish_labels

    def create_publication_then_publish(*arguments):
        conn.execute("CREATE PUBLICATION p FOR ALL TABLES")
        return publish(*arguments)

    monkeypatch.setattr(ClusterRun, "publish_labels", create_publication_then_publish)
    with pytest.raises(InputError, match="publication p"):
        dbscan_db.cluster(url, "t", **NEAR, **output)
    assert live.dump_database(conn) == before

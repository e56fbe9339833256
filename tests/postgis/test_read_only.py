"""Read-only commands return the primary's results on a replica, and for a role with only SELECT."""

import re
from dataclasses import asdict

import psycopg
import pytest

import dbscan_db
from dbscan_db import InputError
from dbscan_db.embedded import temporary_server

SETUP_SQL = """
SELECT setseed(0.5);
CREATE TABLE plain AS SELECT id, id % 3 AS kind, CASE WHEN id % 50 > 0
    THEN ST_SetSRID(ST_Point(round(random() * 300), round(random() * 300)), 32632) END::geometry(Point, 32632) AS geom
FROM generate_series(1, 400) id;
CREATE TABLE uuids AS SELECT md5(id::text)::uuid AS id, kind, geom FROM plain;
CREATE TABLE decimals AS SELECT id / 8.0 AS id, E'a"\\\\,' || kind AS kind, geom FROM plain;
CREATE TABLE squares AS SELECT id, kind, ST_Expand(geom, 2) AS geom FROM uuids;
ALTER TABLE plain ADD PRIMARY KEY (id);
ALTER TABLE uuids ADD PRIMARY KEY (id);
ALTER TABLE decimals ADD PRIMARY KEY (id);
ALTER TABLE squares ADD PRIMARY KEY (id);
CREATE VIEW simple AS SELECT * FROM uuids WHERE kind < 2;
CREATE VIEW numbered AS SELECT row_number() OVER (ORDER BY id) AS id, kind, geom FROM uuids;
CREATE ROLE reader;
GRANT CREATE ON SCHEMA public TO reader;
ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO reader;
GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader;
REVOKE TEMPORARY ON DATABASE postgres FROM PUBLIC;
"""
CASES = {
    "filter": ("plain", {"where": "kind < 2 AND now() > '2000-01-01'"}),
    "volatile": ("plain", {"where": "kind < 2 AND random() < 2"}),
    "uuid": ("uuids", {"where": "kind < 2"}),
    "decimal": ("decimals", {"group_by": "kind"}),
    "shapes": ("squares", {}),
    "view": ("simple", {"key": "id"}),
    "window": ("numbered", {"key": "id"}),
}
CLUSTER_OPTIONS = {"eps": 25, "min_points": 4}


def run_read_only_commands(url, case, output_directory):
    table, options = CASES[case]
    labels = {"into": f"labels_{case}"}
    dry_run_result = dbscan_db.cluster(
        url, table, dry_run=True, overwrite=True, eps=30, predicate="a.kind = b.kind", **labels, **options
    )
    prediction = dbscan_db.predict(
        url, table, "decimals" if case == "decimal" else "uuids", new_into="n", dry_run=True, **labels
    )
    dbscan_db.report(url, table, output_directory / "map.html", overwrite=True, **labels)
    return [
        (
            dry_run_result.clusters,
            dry_run_result.core,
            dry_run_result.border,
            dry_run_result.skipped,
            dry_run_result.written,
            dry_run_result.events,
        ),
        (prediction.labeled, prediction.noise),
        asdict(dbscan_db.quality(url, table, **labels)),
        dbscan_db.suggest(url, table, **options).eps,
        re.findall(r"<h1.*", (output_directory / "map.html").read_text()),
    ]


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    """The replica's URL, and the results that the owner and the reader got while it was a primary."""
    output_directory = tmp_path_factory.mktemp("maps")
    with temporary_server(settings={"fsync": "off"}) as server:
        with psycopg.connect(server.url, autocommit=True) as conn:
            conn.execute(SETUP_SQL)
        for case, (table, options) in CASES.items():
            assert dbscan_db.cluster(
                server.url, table, into=f"labels_{case}", **CLUSTER_OPTIONS, **options
            ).clusters
        with psycopg.connect(server.url, autocommit=True) as conn:
            conn.execute(f"GRANT SELECT ON {', '.join(f'labels_{case}' for case in CASES)} TO reader")
        owner_results = {case: run_read_only_commands(server.url, case, output_directory) for case in CASES}
        reader_url = f"{server.url}&options=-crole%3Dreader"
        reader_results = {
            case: run_read_only_commands(reader_url, case, output_directory) for case in ("filter", "window")
        }
        server.stop()
        (server.data / "standby.signal").touch()
        with psycopg.connect(server.start()) as conn:
            assert conn.execute("SELECT pg_is_in_recovery()").fetchone()[0]
        yield server.url, owner_results, reader_results


@pytest.mark.parametrize("case", CASES)
def test_replica_results_equal_primary_results(replica, case, tmp_path):
    url, owner_results, _ = replica
    assert run_read_only_commands(url, case, tmp_path) == owner_results[case]


def test_role_without_temporary_privilege_gets_owner_results(replica):
    _, owner_results, reader_results = replica
    assert reader_results == {case: owner_results[case] for case in reader_results}


def test_quality_runs_in_callers_transaction_on_replica(replica):
    url, owner_results, _ = replica
    with psycopg.connect(url) as conn:
        conn.execute("SELECT 1")
        assert asdict(dbscan_db.quality(conn, "uuids", into="labels_uuid")) == owner_results["uuid"][2]


def test_replica_rejects_runs_that_need_a_temporary_table(replica, monkeypatch):
    url, *_ = replica
    with pytest.raises(InputError, match="leave `strategy` out"):
        dbscan_db.cluster(url, "uuids", strategy="index", dry_run=True, **CLUSTER_OPTIONS)
    monkeypatch.setattr("dbscan_db.postgis.read.snapshot.MAX_CLIENT_COPY_BYTES", 1000)
    with pytest.raises(InputError, match="must be copied"):
        dbscan_db.suggest(url, "numbered", key="id")

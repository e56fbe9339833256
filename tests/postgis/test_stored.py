"""Reopening a clustering: the recomputed roles must equal those that `cluster` found."""

import random
from functools import partial

import pytest
from oracle import cluster_table, fill_table

import dbscan_db
from dbscan_db.clustering import load_clustering
from dbscan_db.clustering.table import locate_labels
from dbscan_db.engine import memory
from dbscan_db.engine.ids import ROLES

X_COORDINATES = [0, 1, 2, 3, 10, 11, 12, 50]


def read_reopened_labels(db, table="t", **options):
    with load_clustering(table, db, options, purpose="A test", needs_roles=True) as clustering:
        actual = clustering.resolve_roles()
    return {
        key: (cluster or None, ROLES[role - 1])
        for key, cluster, role in zip(*(part.tolist() for part in actual[:3]), strict=True)
        if role
    }


@pytest.mark.parametrize("seed", range(12))
def test_recomputed_roles_match_the_run(conn, url, seed, caplog):
    rng = random.Random(seed)
    weights = ("int", [rng.randint(0, 3) for _ in range(300)])
    fill_table(conn, [(rng.randint(0, 28), rng.randint(0, 28)) for _ in range(300)], w=weights)
    sql_options = {
        "where": rng.choice([None, "id % 5 <> 0"]),
        "predicate": rng.choice([None, None, "a.w + b.w < 6"]),
    }
    options = {"eps": 1.5, "min_points": 4} | sql_options
    options |= rng.choice(
        [{}, {"no_borders": True}, {"min_cluster_size": 7}, {"weight": "w", "min_weight": 7}]
    )
    expected = cluster_table(conn, **options)
    dbscan_db.cluster(conn, "t", **options)
    dbscan_db.cluster(conn, "t", column="zone", role_column="part", **options)

    assert read_reopened_labels(url, into="labels", workers=2) == expected
    assert read_reopened_labels(url, column="zone") == expected
    assert read_reopened_labels(url, **sql_options) == expected
    if "min_cluster_size" not in options:
        recoverable = {
            key: actual for key, actual in expected.items() if actual[0] or not sql_options["where"]
        }
        assert read_reopened_labels(url, predicate=sql_options["predicate"]) == recoverable
    assert "Rows have changed" not in caplog.text


def test_rows_added_later_do_not_create_cores(conn):
    fill_table(conn, X_COORDINATES)
    expected = cluster_table(conn, eps=1, min_points=3)
    dbscan_db.cluster(conn, "t", eps=1, min_points=3)
    conn.execute("INSERT INTO t VALUES (9, 'SRID=32632;POINT(4 0)')")
    assert read_reopened_labels(conn, into="labels") == expected
    assert read_reopened_labels(conn) == expected | {9: (None, "noise")}


def test_changed_rows_are_reported(conn, caplog):
    fill_table(conn, X_COORDINATES)
    dbscan_db.cluster(conn, "t", eps=1, min_points=3)
    read_reopened_labels(conn)
    assert "Rows have changed" not in caplog.text
    conn.execute("DELETE FROM t WHERE id = 6")
    assert read_reopened_labels(conn)[5] == (2, "border")
    assert "Rows have changed" in caplog.text


@pytest.mark.parametrize(
    ("cluster_options", "reopen_options", "message"),
    [
        ({"where": "id > 0", "min_cluster_size": 2}, {}, "give the same `where` again"),
        ({"where": "id > 0", "features": "id", "standardize": True}, {}, "give the same `where` again"),
        ({"predicate": "a.id + b.id > 0"}, {}, "give the same `predicate` again"),
        ({"where": "id > 0"}, {"where": "id > 6"}, "not made with this `where`"),
        ({}, {"predicate": "true"}, "leave it out"),
        ({}, {"eps": 20}, "was made with `eps` 1;"),
        ({}, {"no_borders": True}, "was made without `no_borders`"),
        ({"column": "zone"}, {}, "give `column` zone"),
        ({"into": "labels"}, {}, "name its `into` table"),
        ({}, {"column": "geom"}, "not a label column"),
        ({}, {"into": "t"}, "does not hold a key"),
        ({}, {"into": "labels", "column": "zone"}, "only one"),
    ],
)
def test_mismatched_options_raise_input_error(conn, cluster_options, reopen_options, message):
    fill_table(conn, X_COORDINATES)
    dbscan_db.cluster(conn, "t", eps=1, min_points=3, **cluster_options)
    with pytest.raises(dbscan_db.InputError, match=message):
        read_reopened_labels(conn, **reopen_options)


def test_output_without_metadata_requires_the_options(conn):
    fill_table(conn, X_COORDINATES)
    expected = cluster_table(conn, eps=1, min_points=3)
    dbscan_db.cluster(conn, "t", eps=1, min_points=3)
    conn.execute("COMMENT ON COLUMN t.cluster_id IS NULL; COMMENT ON TABLE labels IS NULL")
    for location in ({}, {"into": "labels"}):
        with pytest.raises(dbscan_db.InputError, match="no record of how"):
            read_reopened_labels(conn, **location)
        with pytest.raises(dbscan_db.InputError, match="do not give the clusters"):
            read_reopened_labels(conn, eps=20, min_points=3, **location)
        assert read_reopened_labels(conn, eps=1, min_points=3, **location) == expected


def test_stale_metadata_is_ignored_after_a_run_that_cannot_comment(conn, caplog):
    fill_table(conn, X_COORDINATES)
    expected = cluster_table(conn, eps=1, min_points=3)
    dbscan_db.cluster(conn, "t", eps=20)
    with conn.transaction(force_rollback=True):
        role = f"{conn.info.dbname}_guest"
        conn.execute(f"CREATE ROLE {role}; GRANT SELECT, UPDATE ON t TO {role}; SET LOCAL ROLE {role}")
        dbscan_db.cluster(conn, "t", eps=1, min_points=3, overwrite=True)
        assert read_reopened_labels(conn, eps=1, min_points=3) == expected
    assert "made with `eps` 20" in caplog.text


def test_a_rerun_between_reopening_and_reading_is_noticed(conn, url):
    fill_table(conn, X_COORDINATES)
    dbscan_db.cluster(conn, "t", eps=1)
    with locate_labels(url, "t") as stored:
        dbscan_db.cluster(conn, "t", eps=20)
        with pytest.raises(dbscan_db.BusyError, match="just rewritten"), stored.open_clustering("A test"):
            pass


def test_rows_past_the_memory_limit_are_refused(conn, monkeypatch, tmp_path):
    fill_table(conn, X_COORDINATES)
    dbscan_db.cluster(conn, "t", eps=1, min_points=3)
    monkeypatch.setattr(memory, "estimate_bytes_per_row", lambda *_: 2**30)
    for command in (
        dbscan_db.suggest,
        dbscan_db.quality,
        partial(dbscan_db.report, file=tmp_path / "map.png"),
        partial(dbscan_db.predict, new_table="t", new_into="p"),
    ):
        with pytest.raises(dbscan_db.InputError, match="holds all rows in memory"):
            command(conn, "t", memory="1GB")


@pytest.mark.parametrize("command", ["suggest", "quality", "predict", "report"])
def test_every_in_memory_command_has_the_memory_flag(cli, command):
    assert "--memory" in cli(command, "--help").stdout


def test_labels_of_another_table_are_refused(conn):
    fill_table(conn, X_COORDINATES)
    fill_table(conn, X_COORDINATES, table="other")
    cluster_table(conn, table="other", eps=1)
    with pytest.raises(dbscan_db.InputError, match=r"holds the labels of public\.other"):
        read_reopened_labels(conn, into="labels")


def test_role_column_overwritten_by_another_run_is_ignored(conn):
    fill_table(conn, X_COORDINATES)
    expected = cluster_table(conn, eps=1, min_points=3)
    dbscan_db.cluster(conn, "t", eps=1, min_points=3, role_column="part")
    dbscan_db.cluster(conn, "t", eps=1, min_points=1, role_column="part", overwrite=True, column="zone")
    assert read_reopened_labels(conn) == expected


def test_clustering_with_text_key_reopens(conn):
    fill_table(conn, X_COORDINATES, name=("text UNIQUE NOT NULL", list("abcdefgh")))
    expected = cluster_table(conn, eps=1, min_points=3)
    dbscan_db.cluster(conn, "t", eps=1, min_points=3, key="name")
    dbscan_db.cluster(conn, "t", eps=1, min_points=3, key="name", into="named", where="id < 99")
    assert read_reopened_labels(conn) == read_reopened_labels(conn, into="named") == expected


def test_output_passed_as_source_names_the_real_source(conn, tmp_path, caplog):
    fill_table(conn, X_COORDINATES)
    dbscan_db.cluster(conn, "t", eps=1, min_points=3, into="labels", summary="groups")
    with pytest.raises(dbscan_db.InputError, match=r"labels of public\.t; .* `into` public\.labels"):
        dbscan_db.quality(conn, "labels")
    with pytest.raises(dbscan_db.InputError, match=r"summary of public\.t; name that table"):
        dbscan_db.quality(conn, "groups")
    assert dbscan_db.export(conn, "labels", tmp_path / "labels.csv").rows == len(X_COORDINATES)
    assert "export public.t with `into` public.labels" in caplog.text

    dbscan_db.cluster(conn, "groups", geom="center", eps=100, min_points=2, column="region")
    assert dbscan_db.quality(conn, "groups", column="region").clusters == 1


@pytest.mark.parametrize("output", [{}, {"role_column": "role"}, {"into": "named"}])
def test_physical_row_order_does_not_change_statistics(conn, output):
    rng = random.Random(0)
    names = [f"{k:03}" for k in rng.sample(range(200), 200)]
    fill_table(
        conn, [(rng.uniform(0, 16), rng.uniform(0, 16)) for _ in names], name=("text UNIQUE NOT NULL", names)
    )
    dbscan_db.cluster(conn, "t", eps=1, key="name", **output)
    conn.execute("CREATE TABLE u AS SELECT name::int AS id, geom FROM t; ALTER TABLE u ADD PRIMARY KEY (id)")
    dbscan_db.cluster(conn, "u", eps=1)
    actual, expected = dbscan_db.quality(conn, "t", into=output.get("into")), dbscan_db.quality(conn, "u")
    assert (actual.clusters, actual.silhouette) == (expected.clusters, pytest.approx(expected.silhouette))
    assert dbscan_db.suggest(conn, "t", key="name").trials == dbscan_db.suggest(conn, "u").trials

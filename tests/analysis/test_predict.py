"""`predict` matches a brute-force oracle, and never writes to the clustering."""

import json
import random
from datetime import date, timedelta

import psycopg
import pytest
from oracle import STRATEGIES, fill_table, make_square, read_column

import dbscan_db
from dbscan_db.clustering import new_table
from dbscan_db.engine import dbscan as expansion

PLANAR = "a.geom, b.geom"
GEOGRAPHY = "a.geom::geography, b.geom::geography"


@pytest.fixture(params=range(4))
def rng(request, monkeypatch):
    """A seeded generator. Odd seeds lower the batch and core limits; seeds 2 and 3 force neighbor-only reads."""
    if request.param >= 2:
        monkeypatch.setattr(new_table, "ROWS_PER_RANGE_QUERY", 0)
        monkeypatch.setattr(new_table, "ROWS_PER_PAIR", 2**-10)
    if request.param % 2:
        monkeypatch.setattr(expansion, "MAX_PAIRS_PER_QUERY", 100)
        monkeypatch.setattr("dbscan_db.engine.nearest.MAX_CORES_PER_ROW", 2)
    return random.Random(f"{request.node.originalname} {request.param}")


@pytest.fixture
def clustered_line(conn):
    """One cluster whose only core is at 1."""
    fill_table(conn, [0, 1, 2])
    fill_table(conn, [1.5, 2.9, None], table="new")
    dbscan_db.cluster(conn, "t", eps=1, min_points=3)
    return conn


def assert_matches_brute_force(db, url, neighbor_sql, distance, strategies=(*STRATEGIES, "auto"), **options):
    """Compare `predict` with a PostGIS query over every pair of a new row a and a core b."""
    db.execute("DROP TABLE IF EXISTS labels; ALTER TABLE t DROP IF EXISTS cluster_id")
    dbscan_db.cluster(db, "t", into="labels", **options)
    expected = db.execute(
        f"SELECT (SELECT l.cluster_id FROM t b JOIN labels l USING (id) WHERE role = 'core' AND ({neighbor_sql}) IS TRUE "
        f"ORDER BY {distance}, b.id LIMIT 1) FROM new a ORDER BY id"
    )
    expected = [label for (label,) in expected]
    assert any(expected)
    dbscan_db.cluster(db, "t", **options)
    sql_options = {name: options[name] for name in ("where", "predicate") if name in options}
    for strategy in strategies:
        for output_options in ({"into": "labels"}, sql_options):
            db.execute("ALTER TABLE new DROP IF EXISTS cluster_id")
            provided = {"predicate": sql_options.get("predicate")} | output_options
            prediction = dbscan_db.predict(url, "t", "new", strategy=strategy, workers=2, **provided)
            assert read_column(db, table="new") == expected, (strategy, output_options)
            assert prediction.labeled == sum(map(bool, expected))
        if "predicate" not in options:
            db.execute("ALTER TABLE new DROP cluster_id")
            dbscan_db.predict(url, "t", "new", strategy=strategy, into="labels", trust_roles=True)
            assert read_column(db, table="new") == expected, strategy


def generate_lattice(rng, count, side=22):
    return [(rng.randint(0, side), rng.randint(0, side)) for _ in range(count)]


def test_planar_points_with_ties_match_oracle(db, module_url, rng):
    fill_table(
        db,
        [*generate_lattice(rng, 220), None],
        index=rng.random() < 0.7,
        w=("int", rng.choices([1, 2, 3], k=221)),
    )
    fill_table(
        db, [*((x / 2, y / 2) for x, y in generate_lattice(rng, 200, 46)), None, "POINT EMPTY"], table="new"
    )
    options = rng.choice(
        [
            {},
            {"where": "id % 5 > 0"},
            {"no_borders": True},
            {"min_cluster_size": 6},
            {"weight": "w", "min_weight": 9},
        ]
    )
    assert_matches_brute_force(
        db, module_url, f"ST_DWithin({PLANAR}, 1.5)", f"ST_Distance({PLANAR})", eps=1.5, **options
    )


def test_lonlat_across_antimeridian_matches_oracle(db, module_url, rng):
    for table in ("t", "new"):
        coordinates = [
            ((179.99 + x / 1000 + 180) % 360 - 180, y / 1000) for x, y in generate_lattice(rng, 200)
        ]
        fill_table(db, [*coordinates, None], 4326, table=table, kind=rng.choice(["geometry", "geography"]))
    assert_matches_brute_force(
        db, module_url, f"ST_DWithin({GEOGRAPHY}, 160)", f"ST_Distance({GEOGRAPHY})", eps="160m"
    )


@pytest.mark.parametrize("srid", [32632, 4326])
@pytest.mark.parametrize("shape_tables", [("t",), ("new",), ("t", "new")])
def test_mixed_shapes_and_points_match_oracle(db, module_url, srid, shape_tables, monkeypatch):
    if len(shape_tables) == 2:
        monkeypatch.setattr("dbscan_db.engine.nearest.MAX_CORES_PER_ROW", 1)
    rng, scale = random.Random(str(shape_tables)), 0.001 if srid == 4326 else 1
    for table in ("t", "new"):
        coordinates = [(x * scale, y * scale) for x, y in generate_lattice(rng, 90)]
        fill_table(
            db,
            [make_square(*at, 0.7 * scale) if table in shape_tables else at for at in coordinates],
            srid,
            table=table,
        )
    pair, eps = (GEOGRAPHY, 170) if srid == 4326 else (PLANAR, 1.5)
    assert_matches_brute_force(
        db, module_url, f"ST_DWithin({pair}, {eps})", f"ST_Distance({pair})", eps=f"{eps}m", min_points=3
    )


def test_intersects_matches_oracle(db, module_url, rng):
    bow_tie = "POLYGON((0 0,4 4,4 0,0 4,0 0))"
    fill_table(db, [*(make_square(*at) for at in generate_lattice(rng, 120)), bow_tie])
    fill_table(
        db, [bow_tie, *(rng.choice([make_square(*at), at]) for at in generate_lattice(rng, 120))], table="new"
    )
    assert_matches_brute_force(db, module_url, f"ST_DWithin({PLANAR}, 0)", "0 + 0", intersects=True)


def test_time_and_groups_match_oracle(db, module_url, rng):
    for table, kind, names in (("t", "varchar(1)", ["a", "b", None]), ("new", "text", ["b", "ab", None])):
        days = [date(2024, 1, 1) + timedelta(rng.randint(0, 9)) for _ in range(250)]
        when = (rng.choice(["date", "timestamp"]), [*days[1:], None])
        fill_table(
            db, generate_lattice(rng, 250, 9), table=table, at=when, g=(kind, rng.choices(names, k=250))
        )
    neighbor_sql = (
        f"ST_DWithin({PLANAR}, 2) AND abs(a.at::date - b.at::date) <= 2 AND a.g IS NOT DISTINCT FROM b.g"
    )
    assert_matches_brute_force(
        db, module_url, neighbor_sql, f"ST_Distance({PLANAR})", eps=2, time="at", time_eps="2d", group_by="g"
    )


def test_new_features_use_clustered_standardization(db, module_url, rng):
    for table, kind, spread in (("t", "int", 1), ("new", "float8", 1.7)):
        u, v = ([rng.randint(0, side) * spread for _ in range(150)] for side in (40, 4000))
        fill_table(db, [None] * 150, table=table, u=(kind, u), v=(kind, v))
    steps = [f"abs(a.{c} - b.{c}) / (SELECT stddev_pop({c}) FROM t WHERE id > 20)" for c in "uv"]
    options = {"features": "u,v", "standardize": True, "metric": "manhattan", "where": "id > 20"}
    assert_matches_brute_force(
        db, module_url, " + ".join(steps) + " <= 0.35", " + ".join(steps), eps=0.35, **options
    )


def test_three_d_matches_oracle(db, module_url):
    rng = random.Random(0)
    for table in ("t", "new"):
        fill_table(db, [(*at, rng.randint(0, 6)) for at in generate_lattice(rng, 150, 8)], table=table)
    assert_matches_brute_force(
        db, module_url, f"ST_3DDWithin({PLANAR}, 1.5)", f"ST_3DDistance({PLANAR})", eps=1.5, three_d=True
    )


def test_predicates_match_oracle(db, module_url, rng):
    for table in ("t", "new"):
        fill_table(db, generate_lattice(rng, 120, 14), table=table, v=("int", rng.choices(range(150), k=120)))
    neighbor_sql = f"ST_DWithin({PLANAR}, 3) AND abs(a.v - b.v) < 30"
    assert_matches_brute_force(
        db, module_url, neighbor_sql, f"ST_Distance({PLANAR})", eps=3, predicate="a.v - b.v < 30"
    )
    assert_matches_brute_force(
        db, module_url, "abs(a.v - b.v) < 2", "0 + 0", ["auto"], predicate="a.v - b.v < 2"
    )


@pytest.mark.parametrize(
    ("srid", "new_srid", "options"),
    [
        (32632, 4326, {"eps": 1}),
        (32632, 2056, {"eps": 1, "metric": "manhattan"}),
        (32632, 4326, {"predicate": "ST_DWithin(a.geom, b.geom, 1)"}),
        (4326, 32632, {"eps": "1.1m"}),
        (3857, 4326, {"eps": "1.1m"}),
    ],
)
def test_new_rows_are_transformed_to_clustered_srid(conn, srid, new_srid, options):
    for table, xs, target in (("t", [0, 1, 2], srid), ("new", [1.5, 2.9], new_srid)):
        fill_table(conn, [*((5e5 + x, 52e5) for x in xs), "POINT EMPTY"], table=table)
        conn.execute(f"UPDATE {table} SET geom = ST_Transform(geom, {target})")
    dbscan_db.cluster(conn, "t", min_points=3, **options)
    dbscan_db.predict(conn, "t", "new", predicate=options.get("predicate"))
    assert read_column(conn, table="new") == [1, None, None]


@pytest.mark.parametrize("kind", ["geometry", "geography"])
def test_few_new_rows_use_index_strategy(conn, url, kind):
    coordinates = [(x / 1e4, 0) for x in range(1000)] + [(1, 0)] * 200
    fill_table(conn, coordinates, 4326, kind=kind, w=("int", [1] * 1200))
    conn.execute(f"ALTER TABLE t ALTER geom TYPE {kind}(Point, 4326)")
    fill_table(conn, [(0.05, 0), (0.02, 1e-4), (0, 0), (0.5, 0)], 4326, table="new")
    dbscan_db.cluster(conn, "t", eps="12m", weight="w", min_weight=3, into="labels")
    conn.execute("UPDATE t SET w = NULL WHERE id = 2")  # the only core within eps of (0, 0) is now skipped
    for requested, used in (("block", "block"), ("auto", "index")):
        assert (
            dbscan_db.predict(url, "t", "new", into="labels", strategy=requested, trust_roles=True).strategy
            == used
        )
        assert read_column(conn, table="new") == [1, 1, None, None]

    conn.execute("UPDATE new SET geom = 'SRID=4326;POINT(1 0)' WHERE id = 4")  # among 200 coincident rows
    assert dbscan_db.predict(url, "t", "new", into="labels", trust_roles=True).strategy == "block"
    assert read_column(conn, table="new") == [1, 1, None, 2]


def move_rows(conn, where, offset):
    conn.execute(f"UPDATE t SET geom = ST_Translate(geom, {offset}, 0) WHERE {where}")


@pytest.fixture(params=[{"into": "labels"}, {"role_column": "part"}, {}, {"no_borders": True}], ids=str)
def predict_at(request, conn):
    """Cluster rows 1-8 at x = 0-7, 9-13 at 100-104 and 14-18 at 200-204. Return a function that predicts."""
    fill_table(conn, [*range(8), *range(100, 105), *range(200, 205), *range(1000, 4000, 3)])
    dbscan_db.cluster(conn, "t", eps=1, min_points=3, **request.param)

    def predict_positions(positions, **options):
        conn.execute("DROP TABLE IF EXISTS new")
        fill_table(conn, positions, table="new")
        dbscan_db.predict(conn, "t", "new", into=request.param.get("into"), **options)
        return read_column(conn, table="new")

    return predict_positions


@pytest.mark.parametrize("strategy", ["auto", "index"])
def test_isolated_former_core_labels_no_row(conn, predict_at, strategy):
    move_rows(conn, "id = 10", 400)
    assert predict_at([501, 103.5, 3], strategy=strategy) == [None, 2, 1]


def test_core_with_deleted_neighbors_labels_no_row(conn, predict_at):
    conn.execute("DELETE FROM t WHERE id IN (10, 12)")
    assert predict_at([102, 3]) == [None, 1]


def test_a_cluster_that_moved_whole_keeps_its_id(conn, predict_at):
    move_rows(conn, "id BETWEEN 9 AND 13", 400)
    assert predict_at([102, 502]) == [None, 2]


@pytest.mark.parametrize(
    ("where", "offset", "position"), [("id BETWEEN 5 AND 8", 500, 505), ("id BETWEEN 9 AND 13", -92, 10)]
)
def test_a_row_in_a_split_or_merged_cluster_is_refused(conn, predict_at, where, offset, position):
    move_rows(conn, where, offset)
    with pytest.raises(
        dbscan_db.InputError, match=r"1 of the new rows .* merged or split since; run cluster"
    ):
        predict_at([position, 202])
    assert len(conn.execute("TABLE new").description) == 2
    assert predict_at([202]) == [3]


def test_hdbscan_refuses_merged_clusters_and_labels_appended_rows(conn):
    fill_table(conn, [*range(8), *range(100, 108), *range(200, 208)])
    dbscan_db.cluster(conn, "t", method="hdbscan")
    conn.execute("INSERT INTO t (id, geom) VALUES (25, 'SRID=32632;POINT(103.5 0)')")
    options = {"new_where": "id = 25", "new_column": "predicted"}
    dbscan_db.predict(conn, "t", "t", **options)
    assert read_column(conn, "predicted")[-1] == 2
    move_rows(conn, "id <= 8", 100.25)
    with pytest.raises(dbscan_db.InputError, match="merged or split"):
        dbscan_db.predict(conn, "t", "t", **options)


def test_trust_roles_needs_stored_roles(clustered_line, cli):
    assert "drop --trust-roles" in cli("predict", "t", "new", "--trust-roles").stderr


def test_neighbor_of_only_a_border_is_noise(clustered_line, cli):
    before = clustered_line.execute("SELECT ctid::text, *, col_description(tableoid, 3) FROM t").fetchall()
    prediction = json.loads(cli("predict", "t", "new", "--new-role-column", "part", "--json").stdout)
    assert [prediction[name] for name in ("rows", "labeled", "noise", "skipped")] == [3, 1, 1, 1]
    assert read_column(clustered_line, table="new") == [1, None, None]
    assert read_column(clustered_line, "part", "new") == ["border", "noise", "skipped"]
    assert "0 rows to public.new.cluster_id" in cli("predict", "t", "new").stdout
    assert (
        clustered_line.execute("SELECT ctid::text, *, col_description(tableoid, 3) FROM t").fetchall()
        == before
    )


def test_view_with_text_key_is_labeled_into_table(clustered_line):
    clustered_line.execute("CREATE VIEW v AS SELECT 'k' || id AS name, geom AS place, geom AS other FROM new")
    with pytest.raises(dbscan_db.InputError, match="`new_key`"):
        dbscan_db.predict(clustered_line, "t", "v")
    options = {"new_key": "name", "new_geom": "place", "new_into": "out"}
    dbscan_db.predict(clustered_line, "t", "v", **options)
    clustered_line.execute("DELETE FROM new WHERE id = 3")
    assert dbscan_db.predict(clustered_line, "t", "v", **options).written == 1
    assert clustered_line.execute("TABLE out ORDER BY 1").fetchall() == [
        ("k1", 1, "border"),
        ("k2", None, "noise"),
    ]


def test_labels_new_rows_of_clustered_table(clustered_line):
    clustered_line.execute("INSERT INTO t SELECT id + 3, geom FROM new")
    dbscan_db.predict(clustered_line, "t", "t", new_column="guess", new_where="id > 3")
    assert read_column(clustered_line, "guess") == [None, None, None, 1, None, None]


def test_the_clustering_is_never_the_output(clustered_line):
    dbscan_db.cluster(clustered_line, "t", eps=1, min_points=3, into="labels")
    clustered_line.execute("CREATE VIEW v AS TABLE t")
    for tables, options in (
        (("t", "t"), {}),
        (("t", "t"), {"new_column": "other", "new_role_column": "CLUSTER_ID"}),
        (("v", "t"), {"key": "id", "eps": 1, "min_points": 3}),
        (("t", "new"), {"new_into": "t"}),
        (("t", "new"), {"into": "labels", "new_into": "labels"}),
        (("t", "labels"), {"into": "labels", "new_into": "labels"}),
    ):
        with pytest.raises(dbscan_db.InputError, match=r"part of the clustering|no geometry"):
            dbscan_db.predict(clustered_line, *tables, overwrite=True, **options)
    assert read_column(clustered_line) == read_column(clustered_line, table="labels") == [1, 1, 1]


def test_replacing_other_output_kind_requires_overwrite(clustered_line):
    dbscan_db.cluster(clustered_line, "new", eps=5, min_points=1)
    with pytest.raises(dbscan_db.InputError, match="`overwrite`"):
        dbscan_db.predict(clustered_line, "t", "new")
    assert dbscan_db.predict(clustered_line, "t", "new", overwrite=True, dry_run=True).written == 1
    assert read_column(clustered_line, table="new") == [1, 1, None]
    dbscan_db.predict(clustered_line, "t", "new", overwrite=True)
    assert read_column(clustered_line, table="new") == [1, None, None]
    with pytest.raises(dbscan_db.InputError, match="holds the predicted labels"):
        dbscan_db.cluster(clustered_line, "new", eps=5)
    with pytest.raises(dbscan_db.InputError, match="holds predictions"):
        dbscan_db.predict(clustered_line, "new", "t", new_column="back")


def test_callers_transaction_is_not_committed(clustered_line):
    with clustered_line.transaction(force_rollback=True):
        clustered_line.execute("INSERT INTO new VALUES (4, 'SRID=32632;POINT(0 0)')")
        dbscan_db.predict(clustered_line, "t", "new")
        assert read_column(clustered_line, table="new") == [1, None, None, 1]
    assert len(clustered_line.execute("TABLE new").description) == 2


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("old", "new"), [([], [1]), ([0, 9], [1]), ([0] * 4, []), ([0] * 4, [None])])
def test_no_cores_or_no_new_rows_labels_nothing(db, strategy, old, new):
    fill_table(db, old)
    fill_table(db, new, table="new")
    dbscan_db.cluster(db, "t", eps=1)
    prediction = dbscan_db.predict(db, "t", "new", strategy=strategy)
    assert (prediction.rows, prediction.labeled) == (len(new), 0)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({}, "UPDATE new SET geom = ST_SetSRID(geom, 0)", "names no coordinate system"),
        ({}, "UPDATE new SET geom = ST_SetSRID(geom, 4326) WHERE id = 2", "is not in SRID"),
        ({}, "UPDATE new SET geom = 'SRID=4326;POINT(500 0)'", "leave it out with `new_where`"),
        ({}, "UPDATE new SET geom = 'SRID=4326;POINT(99 0)'", "cannot be brought into"),
        ({}, "ALTER TABLE new ADD cluster_id int DEFAULT 7", "has not marked as its own"),
        ({"group_by": "at"}, "ALTER TABLE new DROP at", "has no column at"),
        ({"time": "at", "time_eps": "1d"}, "ALTER TABLE new ALTER at TYPE timestamptz", "AT TIME ZONE"),
        ({"metric": "manhattan"}, "UPDATE new SET geom = ST_Buffer(geom, 1)", "needs points"),
        ({"predicate": "a.id > 0"}, "SELECT", "give the same `predicate`"),
        ({"method": "optics"}, "SELECT", "made by optics"),
    ],
)
def test_incompatible_input_raises_input_error(db, options, change, message):
    for table in ("t", "new"):
        fill_table(db, range(9), table=table, at=("date", [date(2024, 1, 1)] * 9))
    dbscan_db.cluster(db, "t", **{"eps": 2} | options)
    db.execute(change)
    with pytest.raises(dbscan_db.InputError, match=message):
        dbscan_db.predict(db, "t", "new")


@pytest.mark.parametrize(("srid", "eps"), [(32632, "3"), (4326, "3deg")])
def test_supports_unusual_shapes_keys_and_schemas(url, srid, eps):
    """suggest, quality and predict on partitions with a composite key, and PostGIS off the search path."""
    shapes = [
        "GEOMETRYCOLLECTION(POINT(0 0),LINESTRING(1 0,1 1))",
        "POLYGON((0 0,2 2,2 0,0 2,0 0))",
        "POLYGON((3 3,3 3,3 3,3 3))",
        "MULTIPOINT Z(1 2 5,2 2 6)",
        "LINESTRING EMPTY",
        "POINT(30 30)",
        *(["CIRCULARSTRING(0 0,1 1,2 0)", "TIN(((0 0 0,0 1 0,1 1 0,0 0 0)))"] if srid != 4326 else []),
    ]
    with psycopg.connect(url, autocommit=True) as conn:
        conn.execute("DROP EXTENSION postgis; CREATE SCHEMA gis; CREATE EXTENSION postgis SCHEMA gis")
        for table in ("t", "new"):
            conn.execute(
                f'CREATE TABLE {table} (id int, "Tag" uuid DEFAULT gen_random_uuid(), "the shape" gis.geometry, '
                f'PRIMARY KEY (id, "Tag")) PARTITION BY RANGE (id); CREATE TABLE {table}_all PARTITION OF {table} DEFAULT'
            )
            for row in enumerate(shapes):
                conn.execute(
                    f"INSERT INTO {table} VALUES (%s, DEFAULT, gis.ST_GeomFromText(%s, {srid}))", row
                )
        assert dbscan_db.suggest(url, "t").value > 0
        for output_options in ({"into": "labels"}, {}):
            run = dbscan_db.cluster(url, "t", eps=eps, min_points=3, where="id >= 0", **output_options)
            assert (
                dbscan_db.quality(url, "t", **output_options).rows == run.core + run.border == len(shapes) - 2
            )
            for strategy in STRATEGIES:
                dbscan_db.predict(url, "t", "new", strategy=strategy, **output_options)
                assert read_column(conn, table="new") == [1, 1, 1, 1, None, None, 1, 1][: len(shapes)]

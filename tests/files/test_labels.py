"""`dbscan-db labels` gives the labels of `cluster`, keeps every row and attribute, and writes to no database."""

import csv
import json
import random
from decimal import Decimal

import pyarrow as pa
import pyogrio
import pytest
import shapely

import dbscan_db
from dbscan_db import InputError


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def visits(db):
    rng = random.Random(5)
    db.execute("""CREATE TABLE visits (id int PRIMARY KEY, kind text, people numeric(4, 1), at timestamptz,
        geom geometry(Point, 4326))""")
    db.cursor().executemany(
        """INSERT INTO visits VALUES (%s, %s, %s, '2024-01-01'::timestamptz + %s * interval '1 hour',
            ST_SetSRID(ST_MakePoint(%s, %s), 4326))""",
        [
            (
                k,
                rng.choice(["a", "b", None]),
                Decimal(rng.randint(1, 30)) / 10,
                rng.randint(0, 99),
                None if k == 7 else 8 + rng.random() / 50,
                47 + rng.random() / 50,
            )
            for k in range(300)
        ],
    )
    db.execute(
        "CREATE TABLE lots AS SELECT id, ST_Buffer(ST_Transform(geom, 2056), 30, 2) AS geom FROM visits"
    )
    db.execute("ALTER TABLE lots ADD PRIMARY KEY (id)")


@pytest.mark.parametrize(
    ("table", "suffix", "options"),
    [
        ("visits", "gpkg", {"eps": "100m"}),
        ("visits", "csv", {"eps": "200m", "group_by": "kind"}),
        ("visits", "geojson", {"eps": "200m", "time": "at", "time_eps": "12h"}),
        ("visits", "parquet", {"eps": "100m", "weight": "people", "min_weight": 6}),
        ("visits", "parquet", {"method": "hdbscan", "min_cluster_size": 8}),
        ("lots", "csv", {"eps": "40m"}),
        ("lots", "fgb", {"intersects": True}),
    ],
)
def test_labels_of_a_file_and_a_table_match_cluster(db, visits, tmp_path, table, suffix, options):
    db.execute("DROP TABLE IF EXISTS labels")  # otherwise earlier cluster ids would carry over
    result = dbscan_db.cluster(db, table, into="labels", **options)
    expected = db.execute("SELECT coalesce(cluster_id::text, ''), role FROM labels ORDER BY id").fetchall()
    dbscan_db.export(db, table, file := tmp_path / f"in.{suffix}")
    for source, database in ((file, None), (table, db)):
        statistics = dbscan_db.labels(
            source, db=database, output=tmp_path / "o.csv", overwrite=True, **options
        )
        assert [(row["cluster_id"], row["role"]) for row in read_csv(tmp_path / "o.csv")] == expected
        assert statistics.clusters == result.clusters > 1 and statistics.noise == result.noise


def test_the_command_needs_no_database_and_keeps_rows_and_attributes(cli, tmp_path):
    points = shapely.to_wkb(shapely.points([2600000, 2609000, 2600005], 1200000))
    table = pa.table({"fid": [4, 9, 12], "xmin": ["08001", None, "7"], "role": ["x", "y", "z"], "g": points})
    pyogrio.write_arrow(
        table, tmp_path / "in.gpkg", geometry_name="g", geometry_type="Point", crs="EPSG:2056"
    )
    arguments = ["labels", tmp_path / "in.gpkg", "--eps", "10m", "--min-points", 2, "-o", tmp_path / "o.gpkg"]
    process = cli(*arguments, "--json", env={"DBSCAN_DB_URL": "not a database"})
    assert json.loads(process.stdout).items() >= {"rows": 3, "clusters": 1, "core": 2, "noise": 1}.items()
    metadata, actual = pyogrio.read_arrow(tmp_path / "o.gpkg", layer="o", return_fids=True)
    assert metadata["crs"] == "EPSG:2056" and actual.to_pydict() == {
        "fid": [4, 9, 12],
        "xmin": ["08001", None, "7"],
        "role_2": ["x", "y", "z"],
        "cluster_id": [1, None, 1],
        "role": ["core", "noise", "core"],
        "geom": points.tolist(),
    }
    assert "--overwrite" in cli(*arguments).stderr


def test_a_query_needs_only_select(conn, cli, as_new_role, tmp_path):
    conn.execute(
        "CREATE TABLE t AS SELECT k AS x, 0 AS y, 10::numeric ^ 25 + 0.5 AS big FROM generate_series(1, 3) k"
    )
    role, reader = as_new_role()
    conn.execute(f"GRANT SELECT ON t TO {role}")
    reader.execute("SET default_transaction_read_only = on")
    dbscan_db.labels("t", db=reader, output=tmp_path / "a.csv", srid=0, eps=1, min_points=2, where="x > 1")
    actual = [(row["x"], Decimal(row["big"]), row["cluster_id"]) for row in read_csv(tmp_path / "a.csv")]
    assert actual == [(x, Decimal("10000000000000000000000000.5"), "1") for x in "23"]
    query = "SELECT x, x, ST_MakePoint(x, y) AS place FROM t ORDER BY 1 DESC; -- all"
    cli("labels", "--query", query, "--eps", 1, "--min-points", 3, "-o", tmp_path / "b.csv", check=True)
    assert [(row["x_2"], row["role"], row["wkt"]) for row in read_csv(tmp_path / "b.csv")] == [
        ("3", "border", "POINT (3 0)"),
        ("2", "core", "POINT (2 0)"),
        ("1", "border", "POINT (1 0)"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "lon > 1"}, "`where` is SQL"),
        ({"time": "day", "time_eps": "1d"}, "day holds values such as '?45376'?, and `time` needs dates"),
        ({"weight": "paid", "min_weight": 1}, r"such as '\$1250.5', and `weight` needs numbers"),
        ({"group_by": "nope"}, "no column nope"),
        ({"column": "role"}, "same column"),
    ],
)
def test_invalid_options_raise_with_the_cause(tmp_path, options, message):
    (tmp_path / "in.csv").write_text("lon,lat,day,paid\n1,2,45376,$1250.5\n")
    with pytest.raises(InputError, match=message):
        dbscan_db.labels(tmp_path / "in.csv", output=tmp_path / "o.csv", eps="1m", **options)
    assert not (tmp_path / "o.csv").exists()


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ("visits", {"eps": "300m", "group_by": "kind", "time": "at", "time_eps": "2d"}),
        ("(SELECT id, ST_Transform(geom, 3857) AS geom FROM lots)", {"eps": "40m"}),
    ],
)
def test_summary_matches_that_of_cluster(db, visits, tmp_path, table, options):
    db.execute(
        f"DROP TABLE IF EXISTS t, s; CREATE TABLE t AS SELECT * FROM {table} q; ALTER TABLE t ADD PRIMARY KEY (id)"
    )
    dbscan_db.cluster(db, "t", summary="s", **options)
    dbscan_db.export(db, "t", tmp_path / "a.gpkg", summary="s")
    dbscan_db.labels("t", db=db, output=tmp_path / "b.gpkg", summary="s", **options)
    dbscan_db.labels("t", db=db, output=tmp_path / "c.csv", summary=str(tmp_path / "d.fgb"), **options)
    for expected_layer, file, actual_layer in (
        ("outlines", "b.gpkg", "s"),
        ("centers", "b.gpkg", "s_centers"),
        ("outlines", "d.fgb", "d"),
    ):
        expected = pyogrio.read_arrow(tmp_path / "a.gpkg", layer=expected_layer, datetime_as_string=True)[1]
        actual = pyogrio.read_arrow(tmp_path / file, layer=actual_layer, datetime_as_string=True)[1]
        exact_columns = [
            name for name in actual.column_names[:-1] if name not in ("area", "center_x", "center_y")
        ]
        assert (
            len(actual) > 1
            and actual.select(exact_columns).to_pylist() == expected.select(exact_columns).to_pylist()
        )
        assert actual["area"].to_pylist() == pytest.approx(expected["area"].to_pylist())
        assert (
            shapely.hausdorff_distance(
                *(shapely.from_wkb(t[-1].to_pylist()) for t in (actual, expected))
            ).max()
            < 1e-6
        )


def test_summary_is_written_without_clusters_or_geometry(tmp_path):
    (source := tmp_path / "in.csv").write_text("lon,lat\n1,2\n1,3\n")
    dbscan_db.labels(source, output=tmp_path / "a.gpkg", summary="a", eps="1m")
    assert pyogrio.read_info(tmp_path / "a.gpkg", layer="a_2")["features"] == 0
    options = {"features": "lon,lat", "eps": 1, "min_points": 2}
    dbscan_db.labels(source, output=tmp_path / "b.csv", summary=str(tmp_path / "s.csv"), **options)
    assert read_csv(tmp_path / "s.csv") == [{"cluster_id": "1", "size": "2", "core_count": "2"}]


def test_negative_numbers_of_a_table_stay_numbers_in_a_csv(conn, tmp_path):
    conn.execute("CREATE TABLE t AS SELECT -1.5::float8 AS n, '-1+1' AS note, ST_Point(1, 2) AS geom")
    dbscan_db.labels("t", db=conn, output=tmp_path / "o.csv", eps=1)
    assert [(row["n"], row["note"]) for row in read_csv(tmp_path / "o.csv")] == [("-1.5", "'-1+1")]


@pytest.mark.parametrize(
    ("column", "truncated_name"), [("cluster_id", "cluster_id"), ("Neighborhood", "Neighborho")]
)
def test_label_columns_win_shapefile_name_conflicts(tmp_path, column, truncated_name):
    (source := tmp_path / "in.csv").write_text("lon,lat,population_2020,population\n8,47,1,2\n8.001,47,1,2\n")
    for eps, name in (("1m", column.lower()), ("100m", column)):
        output = tmp_path / f"{eps}.shp"
        dbscan_db.labels(source, output=output, eps=eps, min_points=2, column=name)
        source = output
    actual = pyogrio.read_arrow(source)[1].to_pydict()
    assert (actual[truncated_name], actual["role"], actual["role_2"]) == ([1, 1], ["core"] * 2, ["noise"] * 2)
    assert actual["population"] == [2, 2]


def test_names_differing_only_in_case_are_distinguished(db, tmp_path):
    (file := tmp_path / "in.csv").write_text("lon,lat,a,A\n8,47,1,1\n8,47,1,2\n")
    query = 'SELECT ST_Point(8, 47, 4326), 1 AS a, generate_series(1, 2) AS "A"'
    options = {"overwrite": True, "eps": "1m", "min_points": 1}
    with pytest.raises(InputError, match="give a or A_2"):
        dbscan_db.labels(file, output=tmp_path / "o.csv", group_by="A", **options)
    for source, database, name in ((file, None, "A_2"), (query, db, '"A"')):
        for group_by, cluster_count in (("a", 1), (name, 2)):
            result = dbscan_db.labels(
                source, db=database, output=tmp_path / "o.csv", group_by=group_by, **options
            )
            assert result.clusters == cluster_count

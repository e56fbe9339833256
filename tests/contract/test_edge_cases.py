"""Inputs on which the sources could disagree: collations, special values, times in parts and invalid coordinates."""

import geopandas
import pandas as pd
import pyarrow as pa
import pytest
import shapely
from matplotlib.figure import Figure

import dbscan_db
from dbscan_db import InputError

NEAR = {"eps": 5, "min_points": 2}


def create_points(conn, value_type, values):
    """Create the table t, whose points are 1 m apart and have these values in the column v."""
    conn.execute(f"CREATE TABLE t (id int PRIMARY KEY, geom geometry(Point, 32632), v {value_type})")
    for index, value in enumerate(values, 1):
        conn.execute(f"INSERT INTO t VALUES ({index}, 'POINT({500000 + index} 5000000)', {value})")


def iter_csv_sources(path, url):
    """Yield a CSV file of lon and lat as a file, a frame, a table and a query, each with its keywords."""
    yield path, {}
    yield dbscan_db.labels(path, features="lat", eps=0).drop(columns=["cluster_id", "role"]), {}
    dbscan_db.load(path, "t", db=url)
    yield "t", {"db": url}
    yield "SELECT * FROM t ORDER BY id", {"db": url}


def get_ids(labeled):
    return labeled["cluster_id"].fillna(0).tolist()


@pytest.mark.parametrize(
    ("value_type", "values", "expected"),
    [
        ("citext", ["'cafe'", "'CAFE'", "'Cafe'"], [1, 1, 1]),
        ("text COLLATE ignore_case", ["'cafe'", "'CAFE'", "'Cafe'"], [1, 1, 1]),
        ("float8", ["'NaN'", "NULL", "'NaN'", "NULL"], [1, 2, 1, 2]),
        ("int[]", ["'{1,2}'", "'{1}'", "'{1,2}'"], [1, 0, 1]),
        ("jsonb", ["""'{"a": 1}'""", """'{"a": 1.0}'""", """'{"a": 2}'"""], [1, 1, 0]),
    ],
)
def test_groups_are_compared_by_the_database(conn, url, tmp_path, value_type, values, expected):
    conn.execute("CREATE EXTENSION citext")
    conn.execute(
        "CREATE COLLATION ignore_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
    )
    create_points(conn, value_type, values)
    options = NEAR | {"group_by": "v", "db": url}
    for source in ("t", "SELECT * FROM t ORDER BY id"):
        assert get_ids(dbscan_db.labels(source, **options)) == expected
        dbscan_db.labels(source, output=tmp_path / "t.csv", overwrite=True, **options)
        assert get_ids(pd.read_csv(tmp_path / "t.csv")) == expected
        assert len(dbscan_db.hotspots(source, **options)) == max(expected)
    dbscan_db.cluster("t", **options)
    assert [row[0] or 0 for row in conn.execute("SELECT cluster_id FROM t ORDER BY id")] == expected


def test_hot_spots_are_the_same_in_a_table_a_file_and_a_frame(conn, url, tmp_path):
    conn.execute(f"ALTER DATABASE {conn.info.dbname} SET TimeZone = 'America/Chicago'")
    conn.execute("""
        CREATE TABLE t AS SELECT id, ST_SetSRID(ST_Point(500000 + id * id * 37 % 101, 5e6 + id * id * id * 53 % 97),
            32632) AS geom,
            timestamptz '2025-01-31 20:00+00' + id % 12 * interval '1 hour' AS seen, nullif(id % 3, 1) AS kind
        FROM generate_series(1, 300) id;
        ALTER TABLE t ADD PRIMARY KEY (id)
    """)
    options = {"eps": 12, "time": "seen", "period": "month", "group_by": "kind", "simulations": 19, "db": url}
    dbscan_db.hotspots("t", into="spots", **options)
    query = "SELECT hotspot_id, period::text, size, coalesce(p_value, 0) FROM spots ORDER BY 1, 2"
    expected = conn.execute(query).fetchall()
    assert len({row[3] for row in expected}) > 1
    for source in ("t", "SELECT * FROM t ORDER BY id"):
        dbscan_db.hotspots(source, output=tmp_path / "spots.csv", overwrite=True, **options)
        for spots in (pd.read_csv(tmp_path / "spots.csv"), dbscan_db.hotspots(source, **options)):
            actual = spots.hotspot_id, spots.period.astype(str), spots["size"], spots.p_value.fillna(0)
            assert list(zip(*actual, strict=True)) == expected
    dbscan_db.hotspots("t", into="spots", baseline="public.t", **options)
    assert conn.execute(query).fetchall() == expected
    filtered = options | {"where": "id % 5 > 0"}
    assert dbscan_db.hotspots("t", baseline="public.t", **filtered).equals(
        dbscan_db.hotspots("t", **filtered)
    )


@pytest.mark.parametrize(
    ("header", "times", "time_eps"),
    [
        ("d,t", ["2025-08-01,0112", "2025-08-01,0112", "2025-08-01,2348", "2025-08-02,0054"], "6h"),
        ("d,t", ["2025-08-01,112", "2025-08-01,112", "2025-08-01,2348", "2025-08-02,54"], "6h"),
        ("d,t", ["2025-08-01,01:12", "2025-08-01,01:12", "2025-08-01,23:48", "2025-08-02,00:54"], "6h"),
        ("yr,mo,dy", ["2025,1,1", "2025,1,2", "2025,1,31", "2025,2,1"], "1d"),
        ("yr,mo,dy,hr,mi", ["2025,1,1,0,0", "2025,1,1,0,9", "2025,1,1,0,55", "2025,1,1,1,5"], "10min"),
        ("mo", ["2025-01", "2025-01", "2025-03", "2025-04"], "31d"),
    ],
)
def test_time_may_be_given_in_parts(url, tmp_path, header, times, time_eps):
    path = tmp_path / "fires.csv"
    path.write_text("\n".join([f"lon,lat,{header}", *(f"11.5,48.2,{time}" for time in times)]))
    for source, keywords in iter_csv_sources(path, url):
        labeled = dbscan_db.labels(
            source, eps="1km", min_points=2, time=header, time_eps=time_eps, **keywords
        )
        assert get_ids(labeled) == [1, 1, 2, 2]


def test_rows_with_impossible_coordinates_can_be_skipped(conn, url, tmp_path):
    (path := tmp_path / "ais.csv").write_text("lon,lat\n12.6,55.7\n12.6,55.7\n181,91\n")
    conn.execute("CREATE TABLE t (id serial PRIMARY KEY, geom geometry(Point, 4326))")
    conn.execute("INSERT INTO t (geom) VALUES ('POINT(12.6 55.7)'), ('POINT(12.6 55.7)'), ('POINT(181 91)')")
    sources = [
        (path, {}),
        (pd.read_csv(path), {"x": "lon", "y": "lat", "crs": 4326}),
        ("t", {"db": url}),
        ("SELECT * FROM t ORDER BY id", {"db": url}),
    ]
    for source, keywords in sources:
        with pytest.raises(InputError, match="`skip_invalid`"):
            dbscan_db.labels(source, eps="5m", min_points=2, **keywords)
        labeled = dbscan_db.labels(source, eps="5m", min_points=2, skip_invalid=True, **keywords)
        assert labeled["role"].tolist() == ["core", "core", "skipped"]


def test_coordinate_that_is_no_number_can_be_skipped(tmp_path):
    (path := tmp_path / "sheet.csv").write_text("lon,lat\n12.6,55.7\n12.6,55.7\n#DIV/0!,55.7\n")
    with pytest.raises(InputError, match=r"#DIV/0!.*`skip_invalid`"):
        dbscan_db.labels(path, eps="5m", min_points=2)
    labeled = dbscan_db.labels(path, eps="5m", min_points=2, skip_invalid=True)
    assert labeled["role"].tolist() == ["core", "core", "skipped"]


@pytest.fixture
def points():
    coordinates = [(500000 + x, 5e6) for x in (0, 2, 100, 102, 500)]
    return geopandas.GeoDataFrame({"v": range(5)}, geometry=shapely.points(coordinates), crs=32632)


@pytest.mark.parametrize("suffix", [".csv", ".geojson"])
def test_single_layer_formats_hold_centers_as_columns(points, tmp_path, suffix):
    points = points.to_crs(4326)
    summary, spots = tmp_path / f"summary{suffix}", tmp_path / f"spots{suffix}"
    dbscan_db.labels(points, output=tmp_path / "out.csv", summary=summary, eps="5m", min_points=2)
    dbscan_db.hotspots(points, output=spots, eps="5m", min_points=2)
    expected = [points.geometry.x[:2].mean(), points.geometry.x[2:4].mean()]
    for path in (summary, spots):
        assert geopandas.read_file(path)["center_x"].astype(float).tolist() == pytest.approx(expected)


def test_summary_key_is_named_as_the_labels_are(points, conn, url):
    labeled = dbscan_db.labels(points, column="place_id", **NEAR)
    assert dbscan_db.summary(labeled)["place_id"].tolist() == [1, 2]
    dbscan_db.load(url, points, "t")
    dbscan_db.cluster(url, "t", column="place_id", summary="s", **NEAR)
    assert conn.execute("SELECT count(*) FROM t JOIN s USING (place_id)").fetchone() == (4,)


def test_z_may_be_a_column_of_a_frame():
    frame = pd.DataFrame({"x": [0, 0, 0], "y": [0, 0, 0], "z": [0, 1, 50]})
    assert get_ids(dbscan_db.labels(frame, x="x", y="y", z="z", three_d=True, **NEAR)) == [1, 1, 0]


def test_arrow_streams_and_geoarrow_tables_are_read(points):
    class Stream:
        def __arrow_c_stream__(self, requested_schema=None):
            return pa.table(points.to_arrow()).__arrow_c_stream__(requested_schema)

    for source in (
        Stream(),
        pa.table(points.to_arrow()),
        pa.table(points.to_arrow(geometry_encoding="geoarrow")),
    ):
        assert get_ids(dbscan_db.labels(source, eps="5m", min_points=2)) == [1, 1, 2, 2, 0]


def test_hot_spots_in_a_frame_or_a_file_can_be_drawn(points, tmp_path):
    spots = dbscan_db.hotspots(points, **NEAR)
    assert dbscan_db.plot(spots, ax=Figure().subplots()).dataLim.containsx(500101)
    dbscan_db.hotspots(points, output=tmp_path / "spots.gpkg", **NEAR)
    for source in (spots, tmp_path / "spots.gpkg"):
        assert dbscan_db.report(source, tmp_path / "map.html", overwrite=True).clusters == 2


def test_previous_labels_keep_ids_by_index(points):
    previous = dbscan_db.labels(points[2:], **NEAR)
    assert get_ids(dbscan_db.labels(points, previous=previous, **NEAR)) == [2, 2, 1, 1, 0]


@pytest.mark.real_data
def test_fire_detections_need_their_time_of_day(shared_data):
    path, options = shared_data / "faults" / "firms_date_and_time.csv", {"eps": "1km", "min_points": 3}
    with pytest.raises(InputError, match="whole days"):
        dbscan_db.labels(path, time="acq_date", time_eps="6h", **options)
    assert (
        get_ids(dbscan_db.labels(path, time="acq_date,acq_time", time_eps="6h", **options))
        == [1] * 3 + [2] * 6
    )


@pytest.mark.parametrize(("x", "y"), [("x", "y"), ("lon", "lat")])
def test_coordinate_columns_of_a_query_have_one_crs_in_every_verb(url, tmp_path, x, y):
    def build_counters(y_offset, **options):
        """Return a function that counts the clusters for each way of reading a query."""
        query = f"""SELECT 8 + id / 2 + id * 1e-5 AS {x}, {y_offset} AS {y}, 1 + id / 2 AS cluster_id
            FROM generate_series(0, 3) id"""
        options |= {"db": url, "x": x, "y": y, "min_points": 2}
        return [
            lambda: dbscan_db.labels(query, **options)["cluster_id"].nunique(),
            lambda: dbscan_db.labels(query, output=tmp_path / "t.csv", overwrite=True, **options).clusters,
            lambda: len(dbscan_db.hotspots(query, **options)),
            lambda: dbscan_db.quality(query, **options).clusters,
        ]

    assert [count_clusters() for count_clusters in build_counters(47, eps="5m")] == [2] * 4
    assert [count_clusters() for count_clusters in build_counters(500, eps=0.1, srid=0)] == [2] * 4
    for count_clusters in build_counters(500, eps=0.1):
        with pytest.raises(InputError, match=r"not all longitude and latitude.*`srid=0`"):
            count_clusters()


def test_table_named_like_a_file_is_a_table(conn, url, cli):
    create_points(conn, "int", [1, 2])
    conn.execute("ALTER TABLE t RENAME TO zip")
    assert dbscan_db.cluster(url, "public.zip", **NEAR).clusters == 1
    assert dbscan_db.quality(url, "public.zip").clusters == 1
    assert cli("quality", "public.zip").returncode == 0

"""Hot spots written to a table or a file. tests/analysis/test_hotspots.py tests their values, on frames."""

import json
import re
from pathlib import Path

import geopandas
import psycopg
import pytest
import shapely

from dbscan_db import InputError, hotspots, report
from dbscan_db.analysis.hotspots.options import STATUSES
from dbscan_db.postgis.metadata import parse_metadata

MONTHLY = {"eps": "30m", "min_points": 5, "time": "at", "period": "month"}
# Hot spots are numbered in key order, so random keys would give random ids.
UUID_KEY = "uuid DEFAULT lpad(to_hex(nextval('call_numbers')), 32, '0')::uuid"
VERSION_0_2_SQL = Path(__file__).with_name("hotspots_version_0_2.sql").read_text()
VERSION_0_2_OPTIONS = {"eps": "5m", "min_points": 3, "time": "day", "period": "month", "group_by": "kind"}


def create_calls_table(
    conn, srid=32632, kind="geometry", key="bigint GENERATED ALWAYS AS IDENTITY", time="timestamp"
):
    conn.execute("CREATE SEQUENCE call_numbers")
    conn.execute(
        f"CREATE TABLE calls (id {key} PRIMARY KEY, status text, ward int, at {time}, geom {kind}(Point, {srid}))"
    )
    for location, month, count in [(0, 1, 60), (1, 1, 40), (0, 2, 150), (2, 2, 30)]:
        insert_calls(conn, location, month, count, srid)


def insert_calls(conn, location, month, count, srid=32632):
    conn.execute(f"""INSERT INTO calls (status, ward, at, geom)
        SELECT nullif('open', '{"open" if location == 1 else ""}'), 7,
            date '2023-{month}-01' + n * interval '28 days' / {count},
            ST_Transform(ST_Point(5e5 + 1000 * {location} + 20 * sin(n), 5e6 + 20 * cos(n * n), 32632), {srid})
        FROM generate_series(0, {count} - 1) n""")


def read_entries(conn):
    return conn.execute(
        "SELECT hotspot_id, extract(month FROM period)::int, size, status FROM spots ORDER BY 1, 2"
    ).fetchall()


INITIAL_ENTRIES = [
    (1, 1, 60, "new"),
    (1, 2, 150, "growing"),
    (2, 1, 40, "new"),
    (2, 2, 0, "gone"),
    (3, 2, 30, "new"),
]


@pytest.mark.parametrize(
    "table",
    [
        {},
        {"srid": 4326, "kind": "geography", "time": "date"},
        {"srid": 3857, "key": UUID_KEY},
    ],
)
def test_table_output_matches_frame(conn, url, table):
    create_calls_table(conn, **table)
    conn.execute(
        "CREATE TABLE city AS SELECT ST_Transform(ST_Buffer(ST_Point(501e3, 5e6, 32632), 2000), 4326) AS shape"
    )
    options = MONTHLY | {"group_by": "status,ward", "simulations": 19, "baseline": "city"}
    run = hotspots(url, "calls", into="spots", **options)
    assert (run.rows, run.hot_spots, run.entries, run.significant) == (280, 3, 5, 4)
    assert {name: n for name, n in run.statuses.items() if n} == {"new": 1, "growing": 1, "gone": 1}

    expected = hotspots(url, "calls", **options)
    actual = conn.execute("SELECT * FROM spots ORDER BY hotspot_id, period")
    assert [column.name for column in actual.description] == [*expected]
    for row, expected_row in zip(
        actual, expected.astype(object).where(expected.notna(), None).itertuples(False), strict=True
    ):
        assert row[:8] == (expected_row[0], expected_row[1].date(), *expected_row[2:8])
        assert all(
            shapely.from_wkb(a).equals_exact(b, 1e-6)
            for a, b in zip(row[8:10], expected_row[8:10], strict=True)
        )
        assert row[10:] == pytest.approx(expected_row[10:])
    covered = "SELECT count(*) FROM calls c WHERE EXISTS (SELECT FROM spots WHERE ST_Covers(outline, c.geom::geometry))"
    assert conn.execute(covered).fetchone() == (280,)
    metadata = parse_metadata(conn.execute("SELECT obj_description('spots'::regclass)").fetchone()[0])
    assert (metadata.holds, metadata.options["period"]) == ("hotspots", "month")
    assert "polygons of public.city" in metadata.options["null_hypothesis"] == run.null_hypothesis


def test_rerun_keeps_ids_and_user_defined_values(conn, url):
    create_calls_table(conn)
    hotspots(url, "calls", into="spots", **MONTHLY)
    assert read_entries(conn) == INITIAL_ENTRIES
    versions = conn.execute("SELECT xmin::text FROM spots").fetchall()
    hotspots(url, "calls", into="spots", **MONTHLY)
    assert conn.execute("SELECT xmin::text FROM spots").fetchall() == versions

    conn.execute("ALTER TABLE spots ADD name text; UPDATE spots SET name = 'Station' WHERE hotspot_id = 3")
    hotspots(url, "calls", into="spots", **MONTHLY | {"min_points": 100})
    assert read_entries(conn) == [(1, 2, 150, "new"), (3, 2, 0, "gone")]

    # Reloaded under other keys, with January dropped and March added.
    conn.execute("TRUNCATE calls")
    for location, month, count in [(5, 2, 20), (2, 2, 33), (2, 3, 35), (0, 2, 140), (0, 3, 50)]:
        insert_calls(conn, location, month, count)
    hotspots(url, "calls", into="spots", **MONTHLY)
    assert read_entries(conn) == [
        *[(1, 2, 140, "new"), (1, 3, 50, "shrinking")],
        *[(3, 2, 33, "new"), (3, 3, 35, "stable")],
        *[(4, 2, 20, "new"), (4, 3, 0, "gone")],
    ]
    assert conn.execute("SELECT size FROM spots WHERE name = 'Station'").fetchall() == [(33,)]


def test_version_0_2_table_keeps_ids_and_user_defined_values(conn, url):
    conn.execute(VERSION_0_2_SQL)
    options = VERSION_0_2_OPTIONS
    select_all = """SELECT hotspot_id, period, kind, size, previous_size, status, p_value, center, outline, name
        FROM spots ORDER BY hotspot_id, period"""
    stored_rows = conn.execute(select_all).fetchall()
    hotspots(url, "calls", into="spots", **options)
    assert set(stored_rows) <= set(conn.execute(select_all))
    counts = conn.execute(
        "SELECT observed, previous_observed FROM spots WHERE hotspot_id = 1 ORDER BY period"
    )
    assert counts.fetchall() == [(4, None), (4, 4)]

    # The keys are reversed, hot spot 4 moves by half its width, and a hot spot appears.
    conn.execute("""UPDATE calls SET geom = ST_Translate(geom, 0.5, 0) WHERE id >= 50;
        INSERT INTO calls SELECT id + 50, kind, day, ST_Translate(geom, 700, 0) FROM calls WHERE id >= 50;
        UPDATE calls SET id = -id""")
    hotspots(url, "calls", into="spots", **options)
    rows = conn.execute("SELECT hotspot_id, size, ST_X(center), name FROM spots ORDER BY hotspot_id, period")
    assert rows.fetchall() == [
        (1, 4, 0.5, "Station"),
        (1, 4, 0.5, "Station"),
        (2, 4, 0.5, "Unknown kind"),
        (2, 0, 0.5, None),
        (3, 0, 500.5, "Market"),
        (4, 4, 901, None),
        (6, 4, 1601, None),
    ]


@pytest.mark.parametrize(
    ("old_name", "values"),
    [
        ("name", ["Station", "Station", "Unknown kind", None, "Market", None]),
        ("kind", ["a", "a", None, None, "a", "a"]),
    ],
    ids=["user-defined column", "group column"],
)
@pytest.mark.parametrize("name", ["observed", "merged_into"])
def test_version_0_2_column_with_the_name_of_a_new_column_is_kept(conn, url, old_name, name, values):
    conn.execute(re.sub(rf"\b{old_name}\b(?!')", name, VERSION_0_2_SQL))
    options = VERSION_0_2_OPTIONS | ({"group_by": name} if old_name == "kind" else {})
    for _ in range(2):
        hotspots(url, "calls", into="spots", **options)
        rows = conn.execute(f"SELECT hotspot_id, {name} FROM spots ORDER BY hotspot_id, period").fetchall()
        assert rows == [*zip([1, 1, 2, 2, 3, 4], values, strict=True)]
        first_value = conn.execute(f"SELECT hotspot_{name} FROM spots WHERE hotspot_id = 4").fetchone()
        assert first_value == (4 if name == "observed" else None,)
        assert len(conn.execute("TABLE spots").description) == 16
        conn.execute("UPDATE calls SET id = -id")


def test_role_that_does_not_own_a_version_0_2_table_writes_its_existing_columns(conn, as_new_role, caplog):
    conn.execute(VERSION_0_2_SQL)
    role, writer = as_new_role()
    conn.execute(f"GRANT ALL ON calls, spots TO {role}; DELETE FROM calls WHERE id = 53")
    hotspots(writer, "calls", into="spots", overwrite=True, **VERSION_0_2_OPTIONS)
    assert "Only its owner can give public.spots the column observed" in caplog.text
    assert conn.execute("SELECT size FROM spots WHERE hotspot_id = 4").fetchall() == [(3,)]


def test_merged_into_follows_the_stored_ids(conn, url):
    conn.execute("CREATE TABLE calls (id serial PRIMARY KEY, at date, geom geometry(Point, 32632))")
    insert = "INSERT INTO calls (at, geom) SELECT %s::date, ST_Point(x, 0, 32632) FROM generate_series(%s::int, %s) x"
    options = {"eps": "2m", "min_points": 3, "time": "at", "period": "month", "into": "spots"}
    conn.execute(insert, ["2023-01-01", 900, 905])
    hotspots(url, "calls", **options)
    conn.execute("TRUNCATE calls")
    for row in [("2023-01-01", 0, 20), ("2023-01-01", 30, 35), ("2023-02-28", 0, 35)]:
        conn.execute(insert, row)
    hotspots(url, "calls", **options)
    assert conn.execute("SELECT hotspot_id, merged_into FROM spots WHERE status = 'merged'").fetchall() == [
        (3, 2)
    ]


@pytest.mark.parametrize("key", ["bigint GENERATED ALWAYS AS IDENTITY", UUID_KEY])
def test_aggregates_are_added_in_place_and_cover_each_entrys_rows(conn, url, key, tmp_path):
    create_calls_table(conn, key=key)
    insert_calls(conn, 9, 1, 1)
    hotspots(url, "calls", into="spots", **MONTHLY)
    hotspots(url, "calls", into="spots", aggregate="wards=sum(ward); open=count(status)", **MONTHLY)
    assert read_entries(conn) == INITIAL_ENTRIES
    rows = conn.execute("SELECT wards, open FROM spots ORDER BY hotspot_id, period").fetchall()
    assert rows == [(420, 60), (1050, 150), (280, 0), (None, None), (210, 30)]
    report("spots", tmp_path / "spots.html", db=url)
    assert (tmp_path / "spots.html").exists()
    with pytest.raises(InputError, match="has a column expected already"):
        hotspots(url, "calls", into="spots", aggregate="expected=sum(ward)", **MONTHLY)
    with pytest.raises(InputError, match="`aggregate`"):
        hotspots(url, "calls", aggregate="wards=sum(ward)", **MONTHLY)


@pytest.mark.parametrize(
    ("group", "day", "x"),
    [("nullif(spot, 0)", "0", "0"), ("0", "spot", "0"), ("spot % 2", "0", "100 * spot")],
    ids=["groups at one location", "periods at one location", "locations in two groups"],
)
def test_a_rerun_compares_each_outline_once(conn, monkeypatch, group, day, x):
    conn.execute(f"""CREATE TABLE calls AS
        SELECT id, {group} AS kind, date '2023-01-01' + {day} AS day, ST_Point({x} + id % 2, id % 4 / 2, 32632) AS geom
        FROM generate_series(0, 1199) id, LATERAL (SELECT id / 4 AS spot) spots""")
    options = {"key": "id", "eps": 3, "min_points": 3, "group_by": "kind", "time": "day", "period": "day"}
    hotspots(conn, "calls", into="spots", **options)
    select_all = "SELECT hotspot_id, period, kind, center::text FROM spots ORDER BY 1, 2"
    expected = conn.execute(select_all).fetchall()
    conn.execute("UPDATE calls SET id = -id")
    pair_counts, query_tree = [], shapely.STRtree.query

    def count_pairs(tree, geometries):
        pairs = query_tree(tree, geometries)
        pair_counts.append(pairs.shape[1])
        return pairs

    monkeypatch.setattr(shapely.STRtree, "query", count_pairs)
    hotspots(conn, "calls", into="spots", **options)
    assert conn.execute(select_all).fetchall() == expected
    assert sum(pair_counts) == len(expected) == 300


def test_single_period_runs_in_callers_transaction(conn, url):
    create_calls_table(conn)
    with psycopg.connect(url) as caller:
        insert_calls(caller, 9, 1, 10)
        for _ in range(2):
            hotspots(caller, "calls", eps="30m", into="spots")
        assert read_entries(caller) == [(k, None, size, "new") for k, size in enumerate([210, 40, 30, 10], 1)]
        caller.rollback()
    assert hotspots(url, "calls", eps="30m", into="spots", dry_run=True).entries == 3
    assert conn.execute("SELECT to_regclass('spots')").fetchone() == (None,)
    assert (
        hotspots(
            url, "calls", eps="30m", where="false", into="spots", simulations=9, baseline="uniform"
        ).entries
        == 0
    )


def test_periods_begin_at_midnight_in_the_sessions_zone_or_the_one_given(conn):
    conn.execute("SET TimeZone = 'Asia/Tokyo'")
    create_calls_table(conn, time="timestamptz")
    hotspots(conn, "calls", into="spots", **MONTHLY)
    assert read_entries(conn) == INITIAL_ENTRIES
    hotspots(conn, "calls", into="spots", timezone="UTC", **MONTHLY)
    assert read_entries(conn)[0][:3] == (1, 1, 62)


def test_other_tables_are_not_replaced(conn, url):
    create_calls_table(conn)
    conn.execute("CREATE TABLE homes AS SELECT geom FROM calls")
    for options, message in [
        ({"into": "homes"}, "has not marked as its own"),
        ({"into": "calls", "overwrite": True}, "holds the rows being clustered"),
        ({"into": "homes", "baseline": "homes", "simulations": 9, "overwrite": True}, "is the `baseline`"),
    ]:
        with pytest.raises(InputError, match=message):
            hotspots(url, "calls", eps="30m", **options)
    assert hotspots(url, "calls", eps="30m", into="homes", overwrite=True, dry_run=True).dropped == [
        "public.homes"
    ]
    run = hotspots(url, "calls", eps="30m", into="spots", baseline="homes", simulations=19)
    assert (run.significant, "280 points" in run.null_hypothesis) == (0, True)
    assert conn.execute("SELECT count(*) FROM homes NATURAL JOIN calls").fetchone()[0] >= 280


def test_the_command_writes_a_table_or_a_file(conn, url, cli, tmp_path):
    create_calls_table(conn)
    options = [
        "--eps",
        "30m",
        "--time",
        "at",
        "--period",
        "month",
        "--group-by",
        "status",
        "--simulations",
        19,
    ]
    process = cli("hotspots", "calls", *options, "--into", "spots")
    assert "3 hot spots in 280 rows of public.calls" in process.stdout, process.stderr
    assert "tested" in process.stdout
    assert read_entries(conn) == INITIAL_ENTRIES

    rows = geopandas.GeoDataFrame.from_features(
        [row for (row,) in conn.execute("SELECT ST_AsGeoJSON(calls)::json FROM calls")], crs=32632
    )
    rows.to_crs(4326).assign(at=rows["at"].astype("datetime64[ms]")).to_file(tmp_path / "calls.gpkg")
    geopandas.GeoSeries([rows.union_all().buffer(900)], crs=32632).to_file(tmp_path / "city.gpkg")
    file_options = ["--baseline", "city.gpkg", "-o", "spots.gpkg", "--json"]
    process = cli("hotspots", "calls.gpkg", *options, *file_options, cwd=tmp_path)
    assert "polygons of city.gpkg" in json.loads(process.stdout or process.stderr)["null_hypothesis"]
    actual = geopandas.read_file(tmp_path / "spots.gpkg", layer="spots")
    assert (
        list(zip(actual.hotspot_id, actual.period.dt.month, actual["size"], actual.status, strict=True))
        == INITIAL_ENTRIES
    )
    assert actual.group_status.fillna("").tolist() == ["open", "open", "", "", "open"]
    assert actual.p_value.fillna(0).tolist() == [0.05, 0.05, 0.05, 0, 0.05]
    style = geopandas.read_file(tmp_path / "spots.gpkg", layer="layer_styles").styleQML[0]
    assert re.findall(r'<rule key="(\w+)"', style) == [*STATUSES]
    assert actual.contains(geopandas.read_file(tmp_path / "spots.gpkg", layer="centers")).all()


def test_baseline_of_a_table_may_be_a_frame_but_not_a_query(conn, url):
    create_calls_table(conn)
    options = {"eps": "30m", "simulations": 19, "into": "spots"}
    city = geopandas.GeoSeries([shapely.Point(501e3, 5e6).buffer(3000)], crs=32632)
    assert hotspots(url, "calls", baseline=city, **options).significant == 3
    with pytest.raises(InputError, match="cannot be a query"):
        hotspots(url, "calls", baseline="SELECT geom FROM calls", **options)


def test_options_of_a_table_output_are_refused_with_a_file(conn, url, tmp_path):
    create_calls_table(conn)
    for options, message in [({"dry_run": True}, "`dry_run`"), ({"into": "spots"}, "only one")]:
        with pytest.raises(InputError, match=message):
            hotspots(url, "calls", eps="30m", output=tmp_path / "spots.csv", **options)
    assert not (tmp_path / "spots.csv").exists()

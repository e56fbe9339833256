"""A run in small tiles gives the same result as a run in memory."""

import math
import random
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from oracle import (
    cluster_table,
    compute_expected_labels,
    fill_table,
    get_cluster_members,
    limit_tile_rows,
    make_square,
    read_column,
)

import dbscan_db
from benchmarks.harness import measure_peak_memory
from dbscan_db import InputError
from dbscan_db.engine import memory
from dbscan_db.postgis.tiles import bounded
from dbscan_db.postgis.tiles import tile as tile_module

DISTANCE = "ST_Distance(a.geom, b.geom)"
GEOGRAPHY = "a.geom::geography, b.geom::geography"


@pytest.fixture
def tiles(monkeypatch):
    """The tiles that were clustered."""
    clustered_tiles, cluster_tile = [], bounded.cluster_tile

    def record_tile(snapshot, plan, tile, stage):
        clustered_tiles.append(tile)
        cluster_tile(snapshot, plan, tile, stage)

    monkeypatch.setattr(bounded, "cluster_tile", record_tile)
    return clustered_tiles


def make_spiral(count):
    turns = [math.sqrt(k + 20) * 1.2 for k in range(count)]
    return [(round(turn * math.cos(turn), 1), round(turn * math.sin(turn), 1)) for turn in turns]


@pytest.mark.parametrize("seed", range(3))
def test_cluster_spanning_many_tiles_matches_oracle(conn, url, tiles, seed):
    rng = random.Random(seed)
    shapes = make_spiral(350) + [(rng.randint(-23, 23), rng.randint(-23, 23)) for _ in range(100)] + [None]
    rng.shuffle(shapes)
    fill_table(conn, shapes)
    conn.execute("UPDATE t SET id = id - 1000; UPDATE t SET id = id + 900")  # keys on both sides of 0
    expected = compute_expected_labels(conn, "ST_DWithin(a.geom, b.geom, 1)", DISTANCE, min_points=3)
    with limit_tile_rows(30):
        assert cluster_table(conn, url, eps=1, min_points=3, workers=1) == expected
    assert len(tiles) > 15
    assert max(map(len, get_cluster_members(expected))) > 300


@pytest.mark.parametrize("kind", ["geometry", "geography"])
@pytest.mark.parametrize("latitude", [-17, 89.9])
def test_tiles_are_stitched_across_antimeridian(conn, url, tiles, kind, latitude):
    east = 0.004 / math.cos(math.radians(latitude))
    fill_table(
        conn,
        [((x * east + 360) % 360 - 180, latitude + y * 0.004) for x, y in make_spiral(250)],
        4326,
        kind=kind,
    )
    expected = compute_expected_labels(
        conn, f"ST_DWithin({GEOGRAPHY}, 450)", f"ST_Distance({GEOGRAPHY})", min_points=3, usable="true"
    )
    with limit_tile_rows(70):
        assert cluster_table(conn, url, eps="450m", min_points=3, workers=2) == expected
    assert len(tiles) > 5
    assert max(map(len, get_cluster_members(expected))) > 100


@pytest.mark.parametrize("srid", [32632, 4326])
def test_long_shapes_reach_across_tiles(conn, url, tiles, srid):
    rng, unit = random.Random(srid), 1 if srid != 4326 else 0.03
    shapes = [make_square(rng.randint(0, 60) * unit, rng.randint(0, 60) * unit, unit / 2) for _ in range(300)]
    shapes += [
        f"LINESTRING(0 {y * unit}, {rng.randint(10, 60) * unit} {(y + 9) * unit})" for y in (7, 20, 38, 50)
    ]
    fill_table(conn, shapes, srid, mass=("int", [rng.choice([0, 1, 2]) for _ in shapes]))
    pair, eps = ("a.geom, b.geom", 1.6) if srid != 4326 else (GEOGRAPHY, 5300)
    for min_weight in (3, 6):
        expected = compute_expected_labels(
            conn, f"ST_DWithin({pair}, {eps})", f"ST_Distance({pair})", weights=[("mass", min_weight)]
        )
        with limit_tile_rows(200):
            assert (
                cluster_table(conn, url, eps=f"{eps}m", weight="mass", min_weight=min_weight, workers=1)
                == expected
            )
    assert len(tiles) > 8


def test_dense_tile_is_split_into_chunks(conn, url, tiles):
    rng = random.Random(0)
    shapes = [(10, 10)] * 250 + [(rng.randint(0, 20), rng.randint(0, 20)) for _ in range(200)]
    fill_table(conn, shapes, team=("numeric", [rng.choice(["1", "1.0", None]) for _ in shapes]))
    neighbor_condition = "ST_DWithin(a.geom, b.geom, 2) AND a.team IS NOT DISTINCT FROM b.team"
    with limit_tile_rows(150):
        assert cluster_table(conn, url, eps=2, group_by="team", workers=1) == compute_expected_labels(
            conn, neighbor_condition, DISTANCE, min_points=4
        )
    assert sum(tile.chunks > 1 for tile in tiles) in (1, 2)


def test_chunks_are_spooled_to_unnamed_file(conn, tmp_path, monkeypatch):
    fill_table(conn, [0] * 300)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    directory_listings, link = [], tile_module._link_chunks
    monkeypatch.setattr(
        tile_module,
        "_link_chunks",
        lambda *chunks: (directory_listings.append([*tmp_path.iterdir()]), link(*chunks)),
    )
    with limit_tile_rows(100):
        cluster_table(conn, eps=1, workers=1)
        assert directory_listings and not any(directory_listings)
        monkeypatch.setattr(tile_module, "TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
        with pytest.raises(dbscan_db.Error, match=r"temporary directory \(No space left"):
            cluster_table(conn, eps=1, workers=1)


@pytest.mark.parametrize(
    "output", [{}, {"role_column": "role"}, {"into": "o"}, {"key": "name", "summary": "s"}]
)
def test_reruns_keep_the_ids_of_an_unbounded_run(conn, url, tiles, output):
    rng = random.Random(0)
    for table in ("t", "twin"):
        fill_table(
            conn, [k * 7 % 300 for k in range(200)], table=table, name=("text", [f"n{k}" for k in range(200)])
        )
    twin = {name: f"twin_{value}" if name in ("into", "summary") else value for name, value in output.items()}
    common_options = {
        "eps": 2,
        "min_points": 3,
        "min_cluster_size": 4,
        "where": "ST_X(geom) < 280",
        "workers": 1,
    }
    for _ in range(3):
        with limit_tile_rows(60):
            tiled = dbscan_db.cluster(url, "t", **common_options, **output)
        in_memory = dbscan_db.cluster(url, "twin", **common_options, **twin)
        for attribute in ("clusters", "core", "border", "noise", "written", "events"):
            assert getattr(tiled, attribute) == getattr(in_memory, attribute)
        assert read_column(conn, table=output.get("into", "t")) == read_column(
            conn, table=twin.get("into", "twin")
        )
        moves = ", ".join(f"({rng.randint(1, 200)}, {x})" for x in rng.sample(range(300), 1) * 3 + [290])
        for table in ("t", "twin"):
            conn.execute(
                f"UPDATE {table} SET geom = ST_Point(x, 0, 32632) FROM (VALUES {moves}) m (k, x) WHERE id = k"
            )
            conn.execute(f"DELETE FROM {table} WHERE id % 23 = {len(tiles) % 23}")
    assert len(tiles) > 6
    if "summary" in output:
        assert (
            conn.execute("TABLE s ORDER BY 1").fetchall()
            == conn.execute("TABLE twin_s ORDER BY 1").fetchall()
        )


def test_memory_error_states_required_size(conn):
    fill_table(conn, range(100))
    with pytest.raises(InputError, match=r"below the \d+MB"):
        dbscan_db.cluster(conn, "t", eps=1, memory="100MB")
    for options in ({"eps": 1, "strategy": "index"}, {"method": "optics", "eps": 1}):
        with (
            patch.object(memory, "get_memory_budget", lambda request: 1000),
            pytest.raises(InputError, match=r"needs about \d+MB"),
        ):
            dbscan_db.cluster(conn, "t", **options)


def test_the_default_follows_a_containers_limit(tmp_path, monkeypatch):
    for name, text in {
        "max": "600000000",
        "current": "300000000",
        "stat": "anon 1\ninactive_file 100000000",
    }.items():
        (tmp_path / f"memory.{name}").write_text(text)
    groups_of_process = [(tmp_path / "absent", *memory.CGROUP_V2_FILES), (tmp_path, *memory.CGROUP_V2_FILES)]
    monkeypatch.setattr(memory, "_list_control_groups", lambda: groups_of_process)
    assert memory.get_available_memory() == 400_000_000


def test_the_command_stays_inside_its_budget(conn, url):
    conn.execute(
        """CREATE TABLE t AS SELECT id, ST_Point(
            CASE WHEN id % 2 = 0 THEN 0 ELSE id % 997 END, CASE WHEN id % 2 = 0 THEN 0 ELSE id % 1009 END, 32632
        )::geometry(Point, 32632) AS geom FROM generate_series(1, 700000) id;
        ALTER TABLE t ADD PRIMARY KEY (id); CREATE INDEX ON t USING gist (geom)"""
    )
    in_memory = dbscan_db.cluster(url, "t", eps=1.5, into="o")
    command = [
        sys.executable,
        "-m",
        "dbscan_db",
        "cluster",
        "t",
        "--db",
        url,
        "--eps",
        "1.5",
        "--into",
        "bounded",
    ]
    assert measure_peak_memory([*command, "--memory", "300MB"]) < 300
    assert conn.execute(
        "SELECT count(*) FROM o NATURAL FULL JOIN bounded WHERE cluster_id > 0"
    ).fetchone() == (in_memory.core + in_memory.border,)


@pytest.mark.parametrize("eps", ["450m", "900map"])
def test_web_mercator_in_tiles(conn, url, tiles, eps):
    fill_table(conn, [(2e6 + x * 900, 8.4e6 + y * 900) for x, y in make_spiral(250)], 3857)
    ground = "ST_Transform(a.geom, 4326)::geography, ST_Transform(b.geom, 4326)::geography"
    pair, limit = (ground, 450) if eps == "450m" else ("a.geom, b.geom", 900)
    expected = compute_expected_labels(
        conn, f"ST_DWithin({pair}, {limit})", f"ST_Distance({pair})", min_points=3
    )
    with limit_tile_rows(70):
        assert cluster_table(conn, url, eps=eps, min_points=3, workers=1) == expected
    assert len(tiles) > 3
    assert max(map(len, get_cluster_members(expected))) > 100

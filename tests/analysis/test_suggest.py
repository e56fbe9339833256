"""The k-distance graph matches a brute-force oracle, and the suggested eps meets its target."""

import csv
import gzip
import json
import os
import random
import subprocess
import sys

import numpy as np
import psycopg
import pytest
from oracle import cluster_table, fill_table, filter_by_role, get_cluster_members, make_square, read_column
from sklearn.metrics import adjusted_rand_score

import dbscan_db
from dbscan_db.analysis import k_distance, suggest
from dbscan_db.engine import memory

GRIDS = [(x + left, y) for left in (0, 100) for x in range(3) for y in range(3)] + [(50, 500)]
PLANAR = "ST_Distance(a.geom, b.geom)"
GEODESIC = "ST_Distance(a.geom::geography, b.geom::geography)"


@pytest.fixture(params=range(4))
def rng(request, monkeypatch):
    """A seeded generator. Odd seeds force the spatial index, as for a large table; seeds 0 and 1 estimate trials."""
    if request.param % 2:
        monkeypatch.setattr("dbscan_db.sources.table.MAX_IN_MEMORY_POINTS", 0)
        monkeypatch.setattr("dbscan_db.postgis.read.nearest.SMALL_GROUP_ROWS", 10)
    if request.param < 2:
        monkeypatch.setattr(suggest, "MAX_COUNTED_POINTS", 0)
        monkeypatch.setattr(suggest, "MAX_COUNTED_SHAPES", 0)
    return random.Random(f"{request.node.originalname} {request.param}")


def assert_matches_brute_force(db, distance, *, neighbor_sql="true", tolerance=1e-9, **options):
    """Compare the curve with a brute-force query, and one trial's fractions with a run of `cluster`."""
    suggestion = dbscan_db.suggest(db, "t", **options)
    rows = f"(SELECT * FROM t WHERE NOT ST_IsEmpty(geom::geometry) AND {options.get('where', 'true')})"
    expected = db.execute(
        f"SELECT d FROM {rows} a, LATERAL (SELECT {distance} AS d FROM {rows} b WHERE {neighbor_sql} "
        f"ORDER BY 1 OFFSET {options['min_points'] - 1} LIMIT 1) k ORDER BY d DESC"
    )
    assert suggestion.curve.distances == pytest.approx([d for (d,) in expected], rel=tolerance, abs=1e-7)
    trial = random.Random(str(options)).choice(suggestion.trials)
    run = dbscan_db.cluster(db, "t", eps=trial.eps, dry_run=True, **options)
    usable = run.rows - run.skipped
    assert (trial.core, trial.noise) == pytest.approx((run.core / usable, run.noise / usable))
    assert trial.clusters in (None, run.clusters)


def generate_points(rng, count, side=100):
    coordinates = [(rng.uniform(0, side), rng.uniform(0, side)) for _ in range(count)]
    return coordinates + coordinates[:1] * 8


def test_planar_points_match_oracle(db, rng):
    fill_table(db, [*generate_points(rng, 150), None, "POINT EMPTY"], rng.choice([0, 32632, 2263]))
    assert_matches_brute_force(
        db, PLANAR, min_points=rng.randint(2, 9), where=rng.choice(["true", "id > 40"])
    )


def test_lonlat_points_match_oracle(db, rng):
    lon, lat = rng.choice([(179.5, -17), (10, 70), (0, 88.9)])
    coordinates = [((lon + x + 180) % 360 - 180, lat + y) for x, y in generate_points(rng, 120, 1)]
    for kind in ("geometry", "geography"):
        fill_table(db, [*coordinates, None], 4326, kind=kind)
        assert_matches_brute_force(db, GEODESIC, min_points=rng.randint(2, 6), tolerance=1e-6)


def test_web_mercator_uses_geodesic_distance(db):
    fill_table(db, [(2e6 + x, 8.4e6 + y) for x, y in generate_points(random.Random(0), 60, 5000)], 3857)
    geodesic = "ST_Distance(ST_Transform(a.geom, 4326)::geography, ST_Transform(b.geom, 4326)::geography)"
    assert_matches_brute_force(db, geodesic, min_points=4, tolerance=1e-6)


@pytest.mark.parametrize("srid", [32632, 4326])
def test_grouped_shapes_match_oracle(db, rng, srid):
    scale = 0.001 if srid == 4326 else 1
    shapes = [
        rng.choice(
            [make_square(x, y, 3 * scale), f"LINESTRING({x} {y},{x + 15 * scale} {y - 9 * scale})", (x, y)]
        )
        for x, y in generate_points(rng, 90, 100 * scale)
    ]
    kinds = rng.choices(["a", "b", "rare", None], [20, 20, 3, 5], k=len(shapes) - 1)
    fill_table(db, shapes, srid, index=rng.random() < 0.7, kind_=("text", [*kinds, "alone"]))
    distance = GEODESIC if srid == 4326 else PLANAR
    assert_matches_brute_force(db, distance, min_points=3)
    assert_matches_brute_force(
        db, distance, neighbor_sql="a.kind_ IS NOT DISTINCT FROM b.kind_", min_points=3, group_by="kind_"
    )


def test_grouped_points_match_oracle(db, rng):
    coordinates = generate_points(rng, 100)
    fill_table(db, coordinates, g=("int", [*rng.choices([1, 2, None], k=len(coordinates) - 1), 3]))
    assert_matches_brute_force(
        db, PLANAR, neighbor_sql="a.g IS NOT DISTINCT FROM b.g", min_points=4, group_by="g"
    )


def test_features_match_oracle(db, rng):
    values = {name: ("float8", [rng.gauss(0, 3) for _ in range(80)]) for name in "uvw"}
    fill_table(db, [0] * 80, **values)
    steps = [f"abs(a.{name} - b.{name})" for name in "uvw"]
    assert_matches_brute_force(db, " + ".join(steps), min_points=5, features="u,v,w", metric="manhattan")
    assert_matches_brute_force(
        db, f"greatest({', '.join(steps)})", min_points=5, features="u,v,w", metric="chebyshev"
    )
    assert_matches_brute_force(
        db, f"{steps[0]} / (SELECT stddev_pop(u) FROM t)", min_points=3, features="u", standardize=True
    )


def test_points_that_do_not_fit_in_memory_are_searched_by_index(conn, monkeypatch):
    fill_table(conn, GRIDS)
    eps = dbscan_db.suggest(conn, "t").eps
    monkeypatch.setattr(suggest, "MAX_COUNTED_POINTS", 0)
    monkeypatch.setattr(memory, "estimate_bytes_per_row", lambda *_: 2**30)
    assert dbscan_db.suggest(conn, "t", memory="1GB").eps == eps


def test_dominant_cluster_adds_note(conn):
    fill_table(conn, GRIDS)
    assert dbscan_db.suggest(conn, "t").notes == []
    fill_table(conn, [(x, y) for x in range(10) for y in range(10)] + GRIDS[9:])
    suggestion = dbscan_db.suggest(conn, "t")
    assert {trial.eps: trial.largest for trial in suggestion.trials}[suggestion.eps] == 100 / 110
    assert "one cluster holds 91% of the rows" in suggestion.notes[0]
    assert suggestion.to_frame().set_index("eps").largest[suggestion.eps] == 100 / 110
    assert "<td>90.9%</td><td>&lt;- the knee" in suggestion._repr_html_()


def test_suggested_eps_separates_grids_from_outlier(conn):
    fill_table(conn, GRIDS)
    suggestion = dbscan_db.suggest(conn, "t", min_points=4)
    result = cluster_table(conn, eps=suggestion.eps, min_points=4)
    assert get_cluster_members(result) == [set(range(1, 10)), set(range(10, 19))]
    assert filter_by_role(result, "noise") == {19}
    assert {trial.eps: trial.clusters for trial in suggestion.trials}[suggestion.eps] == 2
    for eps, warning in ((0.5, "all noise"), (600, "one cluster")):
        assert warning in dbscan_db.cluster(conn, "t", eps=eps, min_points=4).warnings[0]


@pytest.mark.parametrize(
    ("shapes", "clusters"),
    [
        (GRIDS * 10, 3),
        (GRIDS[:-1] * 10 + GRIDS[-1:], 2),
        ([0, 70, 100] * 20, 3),
        ([make_square(x * 2, y * 2) for x, y in GRIDS[:-1]] * 2 + [make_square(0, 0)] * 80, 2),
    ],
)
def test_duplicates_do_not_give_eps_0(db, shapes, clusters):
    fill_table(db, shapes)
    suggestion = dbscan_db.suggest(db, "t")
    assert suggestion.value > 0
    assert suggestion.notes
    assert len(get_cluster_members(cluster_table(db, eps=suggestion.eps))) == clusters
    assert dbscan_db.suggest(db, "t", noise="20%").value > 0


@pytest.mark.parametrize("sampled", [False, True])
def test_noise_fraction_is_met(db, rng, sampled, monkeypatch):
    if sampled:
        monkeypatch.setattr(k_distance, "MAX_SEEDS", 1000)
    fill_table(db, [(rng.gauss(0, 100), rng.gauss(0, 100)) for _ in range(3000)])
    suggestion = dbscan_db.suggest(db, "t", noise=rng.choice(["20%", 0.2]), min_points=6)
    assert len(suggestion.curve.distances) == pytest.approx(1000 if sampled else 3000, rel=0.1)
    assert suggestion.eps == dbscan_db.suggest(db, "t", noise="20%", min_points=6).eps
    noise_fraction = dbscan_db.cluster(db, "t", eps=suggestion.eps, min_points=6, dry_run=True).noise / 3000
    assert 0.16 < noise_fraction < 0.24 if sampled else 0.19 < noise_fraction <= 0.2


def test_noise_fraction_is_met_for_sampled_shapes(db, monkeypatch):
    monkeypatch.setattr(k_distance, "MAX_SEEDS", 50)
    rng = random.Random(0)
    fill_table(db, [make_square(rng.gauss(0, 100), rng.gauss(0, 100)) for _ in range(1000)])
    eps = dbscan_db.suggest(db, "t", noise="20%").eps
    assert 190 < dbscan_db.cluster(db, "t", eps=eps, dry_run=True).noise <= 200


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([], {}, "fewer than 4 usable rows"),
        ([0, 1, 2, None], {}, "fewer than 4 usable rows"),
        ([make_square(0, 0)] * 2, {}, "fewer than 4 usable rows"),
        (GRIDS, {"group_by": "id"}, "Every group"),
        ([5] * 9, {}, "all coincide"),
        ([0] * 4 + [1, 2], {"noise": "5%", "group_by": "geom"}, "groups too small"),
        (GRIDS, {"noise": "10"}, "such as 10%"),
        (GRIDS, {"noise": "nan"}, "such as 10%"),
        (GRIDS, {"noise": "5%", "min_points": 1}, "no row is noise"),
        (GRIDS, {"eps": 5}, "takes no `eps`"),
        (GRIDS, {"intersects": True}, "by distance alone"),
        (GRIDS, {"min_points": 10**6}, "up to 10,000"),
        (GRIDS, {"plot": "graph.txt"}, "end the name with"),
        (GRIDS, {"plot": "no/such/directory.png"}, "cannot be written"),
    ],
)
def test_invalid_input_raises_input_error(db, shapes, options, message):
    fill_table(db, shapes)
    with pytest.raises(dbscan_db.InputError, match=message):
        dbscan_db.suggest(db, "t", **options)


def test_the_printed_command_runs_as_pasted(conn, cli, url, tmp_path):
    name = '''"it's $(touch made) $x^$"'''
    fill_table(conn, GRIDS, table=name)
    where = "id::text <> '`touch made`; \"$HOME\"' -- !"
    process = cli("suggest", name, "--where", where, "--db", url, "--plot", tmp_path / "k.png")
    assert "eps 1.5m" in process.stdout, process.stderr
    assert (tmp_path / "k.png").read_bytes().startswith(b"\x89PNG")

    define = f'dbscan-db() {{ "{sys.executable}" -m dbscan_db "$@"; }}; '
    command = process.stdout.splitlines()[-1]
    subprocess.run(["bash", "-c", define + command], cwd=tmp_path, check=True, capture_output=True)
    assert read_column(conn, table=name) == [1] * 9 + [2] * 9 + [None]
    assert os.listdir(tmp_path) == ["k.png"]


def test_json_has_eps_and_no_password(conn, cli, url):
    fill_table(conn, [(x / 1000, y / 1000) for x, y in GRIDS], 4326)
    password = conn.info.password or "swordfish"
    process = cli("suggest", "t", "--json", "--db", psycopg.conninfo.make_conninfo(url, password=password))
    suggestion = json.loads(process.stdout)
    assert (suggestion["eps"], suggestion["unit"], len(suggestion["curve"])) == ("160m", "m", 101)
    assert conn.info.dbname in suggestion["command"]
    assert "password" not in process.stdout
    assert cli("suggest", "t", env={"PYTHONIOENCODING": "ascii"}).returncode == 0


def test_replacing_plot_requires_overwrite(conn, tmp_path):
    fill_table(conn, GRIDS)
    (image_path := tmp_path / "k.svg").write_text("mine")
    with pytest.raises(dbscan_db.InputError, match="`overwrite`"):
        dbscan_db.suggest(conn, "t", plot=image_path)
    dbscan_db.suggest(conn, "t", plot=image_path, overwrite=True)
    assert "eps 1.5 m" in image_path.read_text()


def test_plot_names_missing_extra(conn, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(dbscan_db.Error, match="plot"):
        dbscan_db.suggest(conn, "missing", plot=tmp_path / "k.svg")


def test_command_for_view_includes_into(conn):
    fill_table(conn, GRIDS)
    conn.execute("CREATE VIEW v AS SELECT * FROM t")
    assert dbscan_db.suggest(conn, "v", key="id").command.endswith("--key id --into v_clusters")


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "min_points"), [("chameleon_t4_8k", 12), ("chameleon_t4_8k", 20), ("compound", 4)]
)
def test_the_knee_recovers_published_clusters(db, shared_data, name, min_points):
    with gzip.open(shared_data / f"{name}.csv.gz", "rt") as file:
        rows = list(csv.DictReader(file))
    fill_table(db, [(float(row["x"]), float(row["y"])) for row in rows], 0)
    eps = dbscan_db.suggest(db, "t", min_points=min_points).eps
    dbscan_db.cluster(db, "t", eps=eps, min_points=min_points)
    labels = np.array([label or 0 for label in read_column(db)])
    assert adjusted_rand_score([row["label"] for row in rows], labels) >= 0.85

"""`labels`, which verifies pairs without PostGIS, gives the labels that `cluster` writes."""

import random
from datetime import datetime, timedelta

import pandas as pd
import pytest
import shapely
from oracle import METRIC_SRID, cluster_table, fill_table

import dbscan_db

# An SRID, the column's type, an origin, and the size of one step in its coordinates; a step is about 10 m.
COORDINATE_SYSTEMS = [
    (METRIC_SRID, "geometry", (500_000, 5e6), 10),
    (2263, "geometry", (1e6, 2e5), 30),
    (4326, "geometry", (8, 47), 1e-4),
    (4326, "geography", (179.9985, -16), 1e-4),
    (4326, "geography", (-70, 89.99), 1e-4),
    (3857, "geometry", (1e6, 8e6), 20),
]


def assert_matches_cluster(db, **options):
    expected = cluster_table(db, **options)
    actual = dbscan_db.labels("t", db=db, **options)
    assert {
        row.id: (None if row.cluster_id is pd.NA else row.cluster_id, row.role) for row in actual.itertuples()
    } == expected
    return expected


def to_transformed_wkt(shape, srid, origin, step):
    def transform_coordinates(xy):
        xy = xy * step + origin
        xy[:, 0] -= 360 * ((xy[:, 0] > 180) & (srid == 4326))
        return xy

    return shapely.to_wkt(shapely.transform(shape, transform_coordinates), rounding_precision=-1)


def generate_shape(rng):
    x, y = rng.uniform(0, 60), rng.uniform(0, 60)
    point = shapely.Point(x, y)
    line = shapely.LineString(
        [(x + rng.uniform(-4, 4), y + rng.uniform(-4, 4)) for _ in range(rng.randint(2, 20))]
    )
    ring = point.buffer(rng.uniform(3, 6), quad_segs=3).difference(point.buffer(2.5, quad_segs=2))
    box = shapely.box(x, y, x + rng.uniform(1, 4), y + rng.uniform(1, 4))
    return rng.choice(
        [point, point, line, ring, box, box, shapely.MultiPolygon([box, shapely.box(x - 3, y, x - 2, y + 1)])]
    )


@pytest.mark.parametrize("seed", range(2 * len(COORDINATE_SYSTEMS)))
def test_points_match_cluster(db, seed):
    rng, (srid, kind, origin, step) = random.Random(seed), COORDINATE_SYSTEMS[seed % len(COORDINATE_SYSTEMS)]
    # On a lattice in meters, many pairs are at exactly eps, and many borders tie.
    draw_coordinate = (lambda: rng.randint(0, 30)) if srid == METRIC_SRID else (lambda: rng.uniform(0, 30))
    points = [
        to_transformed_wkt(shapely.Point(draw_coordinate(), draw_coordinate()), srid, origin, step)
        for _ in range(250)
    ]
    points += [None, "POINT EMPTY", *points[:5]]
    fill_table(
        db,
        points,
        srid,
        kind=kind,
        at=(
            "timestamp",
            [
                rng.choice([None, *(datetime(2024, 1, 1) + timedelta(days=d) for d in range(9))])
                for _ in points
            ],
        ),
        kind_of=("text", [rng.choice(["a", "b", None]) for _ in points]),
        people=("real", [rng.choice([0.7, 1.4, 0, None]) for _ in points]),
    )
    actual = assert_matches_cluster(db, eps="20m", min_points=4)
    assert {"core", "skipped"} <= {role for _, role in actual.values()}
    assert_matches_cluster(
        db, eps="40m", min_points=3, group_by="kind_of", time="at", time_eps="3d", min_cluster_size=4
    )
    assert_matches_cluster(
        db, eps="30m", weight="people", min_weight=4.9, no_borders=seed % 2 == 1, where="id % 7 > 0"
    )
    assert_matches_cluster(db, method="hdbscan", min_cluster_size=8)
    assert_matches_cluster(db, method="optics", eps="100m", min_points=5)


@pytest.mark.parametrize("seed", range(2 * len(COORDINATE_SYSTEMS)))
def test_shapes_match_cluster(db, seed):
    rng, (srid, kind, origin, step) = random.Random(seed), COORDINATE_SYSTEMS[seed % len(COORDINATE_SYSTEMS)]
    shapes = [to_transformed_wkt(generate_shape(rng), srid, origin, step) for _ in range(70)]
    fill_table(db, [*shapes, None, "POLYGON EMPTY"], srid, kind=kind)
    assert_matches_cluster(db, eps=f"{rng.uniform(5, 25)}m", min_points=4)
    assert_matches_cluster(db, intersects=True, min_points=3)
    assert_matches_cluster(db, eps="10m", min_area="3000m2")


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "minkowski:3"])
def test_features_match_cluster(db, metric):
    rng = random.Random(metric)
    columns = {
        name: ("float8", [rng.choice([None, *[rng.gauss(0, size)] * 30]) for _ in range(200)])
        for name, size in zip("abc", (1, 2, 9), strict=True)
    }
    fill_table(db, [None] * 200, **columns)
    assert_matches_cluster(db, features="a,b,c", eps=1.5, metric=metric)
    assert_matches_cluster(db, features="a,b,c", eps=0.5, metric=metric, standardize=True)


@pytest.mark.parametrize("seed", range(4))
def test_pair_verifier_matches_postgis_on_spheroid(db, seed):
    rng, (srid, kind, origin, _) = random.Random(seed), COORDINATE_SYSTEMS[2 + seed % 2]
    for _ in range(8):
        fill_table(
            db,
            [
                to_transformed_wkt(generate_shape(rng), srid, origin, 10.0 ** -rng.randint(1, 4))
                for _ in range(2)
            ],
            srid,
            kind=kind,
        )
        (distance,) = db.execute(
            "SELECT max(ST_Distance(a.geom::geography, b.geom::geography)) FROM t a, t b"
        ).fetchone()
        roles = [
            dbscan_db.labels("t", db=db, eps=f"{max(distance + offset, 0)}m", min_points=2).role[0]
            for offset in (1e-3, -1e-3)
        ]
        assert roles == ["core", "noise" if distance else "core"]


def test_suggest_on_frame_matches_table(db):
    rng = random.Random(0)
    for shape in (generate_shape, lambda rng: generate_shape(rng).centroid):
        fill_table(db, [to_transformed_wkt(shape(rng), 4326, (8, 47), 1e-3) for _ in range(60)], 4326)
        frame = dbscan_db.labels("t", db=db, eps="1m")
        expected, actual = dbscan_db.suggest(db, "t"), dbscan_db.suggest(frame)
        assert (actual.eps, actual.trials) == (expected.eps, expected.trials)
        assert actual.curve.distances == pytest.approx(expected.curve.distances, abs=1e-3)
        assert dbscan_db.suggest(db, "SELECT geom FROM t").eps == expected.eps


def test_suggest_curve_counts_duplicate_shapes(db):
    fill_table(db, [shapely.box(x, 0, x + 1, 1).wkt for x in (0, 3, 10) for _ in range(10)])
    for actual in (
        dbscan_db.suggest(db, "t", min_points=12),
        dbscan_db.suggest(db, "TABLE t", min_points=12),
    ):
        assert list(actual.curve.distances) == [6] * 10 + [2] * 20

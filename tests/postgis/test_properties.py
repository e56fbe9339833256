"""Random tables, rich in duplicates and in ties at exactly eps, against the oracle on every strategy."""

import math
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import (
    STRATEGIES,
    cluster_table,
    compute_expected_labels,
    fill_table,
    limit_tile_rows,
    make_square,
)

from dbscan_db.engine import block, verifier
from dbscan_db.engine import dbscan as expansion
from dbscan_db.engine.kernels import tree
from dbscan_db.postgis.read import load
from dbscan_db.postgis.write import copy_in

DISTANCE = "ST_Distance(a.geom, b.geom)"
GEOGRAPHY = "a.geom::geography, b.geom::geography"


@pytest.fixture(params=range(12))
def rng(request, monkeypatch):
    """A seeded generator. Odd seeds shrink every batch, so that small tables cross all batch boundaries."""
    if request.param % 2:
        monkeypatch.setattr(load, "MAX_POINTS_PER_PART", 40)
        monkeypatch.setattr(load, "MAX_SHAPES_PER_PART", 20)
        monkeypatch.setattr(copy_in, "MAX_IDS_PER_STATEMENT", 50)
        monkeypatch.setattr(tree, "_SMALLEST_TASK", 30)
        monkeypatch.setattr(expansion, "MAX_PAIRS_PER_QUERY", 200)
        monkeypatch.setattr(block, "MAX_UNCERTAIN_PAIRS", 4 * tree.LEAF_SIZE**2)
    return random.Random(f"{request.node.originalname} {request.param}")


def assert_matches_oracle(db, expected, url=None, strategies=STRATEGIES, **options):
    for strategy in strategies:
        assert cluster_table(db, url, strategy=strategy, **options) == expected, (strategy, options)
    if "block" in strategies:
        with limit_tile_rows(max(len(expected) * 3 // 4, 20)):
            assert cluster_table(db, url, **options) == expected, ("tiles", options)


def generate_options(rng):
    return {
        "min_points": rng.randint(1, 6),
        "no_borders": rng.random() < 0.2,
        "min_cluster_size": rng.choice([None, None, 5]),
    }


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(-6, 6), st.integers(-6, 6)) | st.none(), max_size=70),
    st.sampled_from([0.1, 1, 3.3, 1e-7]),
    st.sampled_from([0, 1, 2, 5]),
    st.integers(1, 6),
)
def test_lattice_points_match_oracle(db, cells, step, squared, min_points):
    fill_table(db, [cell and (cell[0] * step, cell[1] * step) for cell in cells])
    eps = math.sqrt(squared) * step
    expected = compute_expected_labels(
        db, f"ST_DWithin(a.geom, b.geom, {eps!r})", DISTANCE, min_points=min_points
    )
    assert_matches_oracle(db, expected, eps=eps, min_points=min_points)


def test_planar_points_match_oracle(db, module_url, rng):
    origin, step = rng.choice([0, 5e6, -1e12]), rng.choice([0.1, 1])
    shapes = [(origin + rng.randint(0, 28) * step, rng.randint(0, 28) * step) for _ in range(400)]
    shapes += [None, "POINT EMPTY", (1e15, 1e15)] + shapes[:1] * rng.choice([0, 60])
    rng.shuffle(shapes)
    fill_table(db, shapes, index=rng.random() < 0.8)
    eps, options = rng.choice([1, math.sqrt(2), 2]) * step, generate_options(rng)
    options["where"] = rng.choice(["true", "id % 7 <> 0", "id % 7 <> 0 AND now() > '2000-01-01'"])
    expected = compute_expected_labels(db, f"ST_DWithin(a.geom, b.geom, {eps!r})", DISTANCE, **options)
    assert_matches_oracle(db, expected, module_url, eps=eps, workers=rng.randint(1, 3), **options)


def test_lonlat_points_match_oracle(db, module_url, rng):
    lon, lat = rng.choice([(10, 50), (180, -17), (0, 0), (30, 89.99), (-179.999, -89.995)])
    step = rng.choice([0.001, 0.001, 1e-8, 4])
    shapes = [
        (
            (lon + rng.randint(-9, 9) * step + 180) % 360 - 180,
            max(-90, min(90, lat + rng.randint(-9, 9) * step)),
        )
        for _ in range(170)
    ]
    fill_table(db, [*shapes, None], 4326, kind=rng.choice(["geometry", "geometry(Point,4326)", "geography"]))
    gaps = db.execute(
        f"SELECT ST_Distance({GEOGRAPHY}) FROM t a, t b WHERE a.id = 1 ORDER BY 1 LIMIT 6"
    ).fetchall()
    eps, options = rng.choice(gaps)[0], generate_options(rng)
    usable = "geom IS NOT NULL"
    expected = compute_expected_labels(
        db, f"ST_DWithin({GEOGRAPHY}, {eps!r})", f"ST_Distance({GEOGRAPHY})", usable=usable, **options
    )
    assert_matches_oracle(db, expected, module_url, eps=f"{eps!r}m", workers=rng.randint(1, 3), **options)


def generate_planar_shape(rng, size=40):
    x, y = rng.randint(0, size), rng.randint(0, size)
    ring = ",".join(
        f"{x + 2 * math.cos(k * math.tau / 60)} {y + 2 * math.sin(k * math.tau / 60)}"
        for k in [*range(60), 0]
    )
    return rng.choice(
        [make_square(x, y)] * 4
        + [
            f"POINT({x} {y})",
            f"POINT({x + 0.5} {y + 0.25})",
            f"LINESTRING({x} {y},{x + rng.randint(-4, 4)} {y + rng.randint(1, 4)},{x + 3.3} {y})",
            f"MULTIPOINT({x} {y},{y} {x})",
            f"POLYGON(({ring}))",
            f"POLYGON(({x} {y},{x + 7} {y},{x + 7} {y + 7},{x} {y + 7},{x} {y}),"
            f"({x + 1} {y + 1},{x + 6} {y + 1},{x + 6} {y + 6},{x + 1} {y + 6},{x + 1} {y + 1}))",
            f"POLYGON(({x} {y},{x + 4} {y + 4},{x + 4} {y},{x} {y + 4},{x} {y}))",
            f"MULTIPOLYGON({make_square(x, y, 3)[7:]},{make_square(x + rng.choice([1, 5]), y + 1, 3)[7:]})",
            f"GEOMETRYCOLLECTION({make_square(x, y, 2)},LINESTRING({x + 3} {y},{x + 4} {y + 1}))",
            f"CIRCULARSTRING({x + 0.13} {y},{x + 0.3} {y + 1.2},{x + 2.1} {y + 0.07})",
            f"MULTISURFACE(CURVEPOLYGON(COMPOUNDCURVE({make_square(x, y, 3)[8:-1]})))",
            f"LINESTRING Z({x} {y} 5,{x + 1} {y} 9)",
        ]
    )


def test_planar_shapes_match_oracle(db, module_url, rng):
    fill_table(db, [generate_planar_shape(rng, 55) for _ in range(130)] + [None, "POLYGON EMPTY"])
    eps, options = rng.choice([0, 1, math.sqrt(2), 0.3]), generate_options(rng)
    expected = compute_expected_labels(db, f"ST_DWithin(a.geom, b.geom, {eps!r})", DISTANCE, **options)
    assert_matches_oracle(db, expected, module_url, eps=eps, workers=2, **options)


def test_intersects_with_min_area_matches_oracle(db, rng):
    fill_table(db, [generate_planar_shape(rng) for _ in range(120)])
    is_invalid = " OR ".join(f"NOT ST_IsValid({r}.geom) OR GeometryType({r}.geom) ~ 'COLL'" for r in "ab")
    condition = f"""CASE WHEN NOT a.geom && b.geom THEN false
        WHEN {is_invalid} THEN ST_DWithin(a.geom, b.geom, 0) ELSE ST_Intersects(a.geom, b.geom) END"""
    options, min_area = generate_options(rng), rng.choice([None, 3, 26])
    expected = compute_expected_labels(
        db, condition, weights=[("abs(ST_Area(geom))", min_area)] if min_area else [], **options
    )
    assert_matches_oracle(db, expected, intersects=True, min_area=min_area and f"{min_area}m2", **options)


def test_lonlat_shapes_match_oracle(db, rng):
    lon, lat = rng.choice([(10, 50), (179.98, -17), (0, 0), (30, 85)])
    step = rng.choice([0.001, 0.001, 0.1])

    def generate_shape():
        x, y = rng.uniform(0, 30), rng.uniform(0, 30)
        angles = sorted(rng.uniform(k, k + 0.9) * math.tau / 5 for k in range(5))
        size = rng.choice([0.5, 1, 3])
        corners = [
            f"{(lon + (x + size * math.cos(t)) * step + 180) % 360 - 180} {lat + (y + size * math.sin(t)) * step}"
            for t in angles
        ]
        return rng.choice(
            [
                f"POINT({corners[0]})",
                f"LINESTRING({','.join(corners[:3])})",
                f"POLYGON(({','.join(corners + corners[:1])}))",
            ]
        )

    fill_table(db, [generate_shape() for _ in range(70)], 4326, kind=rng.choice(["geometry", "geography"]))
    eps, options = rng.choice([0.001, 4e4, 1e5]) * step, generate_options(rng)
    expected = compute_expected_labels(
        db, f"ST_DWithin({GEOGRAPHY}, {eps})", f"ST_Distance({GEOGRAPHY})", usable="true", **options
    )
    assert_matches_oracle(db, expected, eps=f"{eps}m", **options)


@pytest.mark.parametrize("points", [True, False])
def test_time_groups_weights_and_predicates_match_oracle(db, rng, points):
    count, start = 220 if points else 120, datetime(2024, 3, 29, tzinfo=UTC)
    time_type = rng.choice(["date", "timestamp", "timestamptz"])
    fill_table(
        db,
        [
            (rng.randint(0, 7), rng.randint(0, 7))
            if points
            else make_square(rng.randint(0, 12), rng.randint(0, 12))
            for _ in range(count)
        ],
        at=(
            time_type,
            [rng.choice([None] + [start + timedelta(hours=12 * k) for k in range(9)]) for _ in range(count)],
        ),
        kind_of=(
            rng.choice(["text", "numeric"]),
            [rng.choice([None, "1", "1.0", "-1"]) for _ in range(count)],
        ),
        mass=(
            rng.choice(["float8", "real", "numeric"]),
            [rng.choice([None, 0, 0.1, 0.1, 0.2, 0.7]) for _ in range(count)],
        ),
    )
    condition, usable, weights, options = ["ST_DWithin(a.geom, b.geom, 1)"], ["true"], [], {}
    if rng.random() < 0.6:
        condition.append("abs(extract(epoch FROM a.at) - extract(epoch FROM b.at)) <= 86400")
        usable.append("at IS NOT NULL")
        options |= {"time": "at", "time_eps": "1d"}
    if rng.random() < 0.6:
        condition.append("a.kind_of IS NOT DISTINCT FROM b.kind_of")
        options |= {"group_by": "kind_of"}
    if rng.random() < 0.6:
        weights.append(("mass", Decimal("0.8")))
        usable.append("mass IS NOT NULL")
        options |= {"weight": "mass", "min_weight": 0.8}
    common_options = generate_options(rng)
    expected = compute_expected_labels(
        db, " AND ".join(condition), DISTANCE, weights=weights, usable=" AND ".join(usable), **common_options
    )
    assert_matches_oracle(db, expected, eps=1, **options, **common_options)

    condition.append("a.id % 3 <= b.id % 3 + 1 AND b.id % 3 <= a.id % 3 + 1")
    expected = compute_expected_labels(
        db, " AND ".join(condition), DISTANCE, weights=weights, usable=" AND ".join(usable), **common_options
    )
    assert_matches_oracle(
        db, expected, eps=1, predicate="a.id % 3 <= b.id % 3 + 1", **options, **common_options
    )


def test_predicates_on_dense_duplicates_match_oracle(db, module_url, rng, monkeypatch):
    monkeypatch.setattr(verifier, "CACHE_SLOTS_PER_ROW", rng.choice([1, 16]))
    srid, step, condition, distance, options = rng.choice(
        [
            (32632, 1, "ST_DWithin(a.geom, b.geom, 1)", DISTANCE, {"eps": 1}),
            (32632, 1, "ST_Intersects(a.geom, b.geom)", "0", {"intersects": True}),
            (4326, 0.001, f"ST_DWithin({GEOGRAPHY}, 120)", f"ST_Distance({GEOGRAPHY})", {"eps": "120m"}),
        ]
    )
    locations = [(rng.randint(0, 5) * step, rng.randint(0, 5) * step) for _ in range(14)]
    points = rng.choices(locations, [1 / k for k in range(1, 15)], k=260)
    shapes = [make_square(*point) for point in points] if "intersects" in options else points
    fill_table(db, shapes, srid, v=("int", [rng.choice([None, *range(400)]) for _ in points]))
    gap, common_options = rng.choice([1, 4, 60]), generate_options(rng)
    expected = compute_expected_labels(
        db, f"abs(a.v - b.v) <= {gap} AND {condition}", distance, **common_options
    )
    assert_matches_oracle(
        db, expected, module_url, predicate=f"a.v - b.v <= {gap}", workers=2, **options, **common_options
    )


def test_features_and_metrics_match_oracle(db, rng):
    names, source = (
        ["p", "q", "r", "s", "u"][: rng.randint(1, 5)],
        rng.choice(["features", "features", "points"]),
    )
    names = names if source == "features" else ["p", "q", "r"][: rng.randint(2, 3)]
    span = round(400 ** (1 / len(names)))
    values = {name: [rng.randint(0, span) / 10 for _ in range(200)] for name in names}
    fill_table(
        db,
        list(zip(*values.values(), strict=True)) if source == "points" else [None] * 200,
        **{n: ("float8", v) for n, v in values.items()},
    )
    differences = [f"abs(a.{name} - b.{name})" for name in names]
    metric, distance = rng.choice(
        [
            ("euclidean", f"sqrt({' + '.join(f'{s} * {s}' for s in differences)})"),
            ("manhattan", " + ".join(differences)),
            ("chebyshev", f"greatest({', '.join(differences)})"),
            ("minkowski:3", f"power({' + '.join(f'power({s}, 3)' for s in differences)}, 1 / 3::float8)"),
        ]
    )
    eps, options = rng.choice([0.1, 0.2]), generate_options(rng)
    expected = compute_expected_labels(db, f"{distance} <= {eps}", distance, usable="true", **options)
    space = {"features": names} if source == "features" else {"three_d": len(names) == 3}
    assert_matches_oracle(db, expected, eps=eps, metric=metric, **space, **options)


def test_key_order_determines_ties_and_ids(db, rng):
    kind, generate_key, order = rng.choice(
        [
            ("text", lambda k: rng.choice("aAbZé_") + str(k), 'name COLLATE "C"'),
            ("uuid", lambda k: f"{rng.getrandbits(128):032x}", "name"),
            ("numeric", lambda k: rng.randint(-99, 99) + Decimal(k) / 1000, "name"),
            ("bigint", lambda k: rng.choice([-1, 1]) * (2**62 + k), "name"),
        ]
    )
    shapes = [(rng.randint(0, 18), rng.randint(0, 18)) for _ in range(220)]
    fill_table(
        db,
        shapes,
        name=(kind, [generate_key(k) for k in range(220)]),
        part=("int2", [rng.randint(0, 2) for _ in shapes]),
    )
    key, order = rng.choice([("name", order), ("part,name", f"part, {order}")])
    expected = compute_expected_labels(db, "ST_DWithin(a.geom, b.geom, 1)", DISTANCE, min_points=4, key=order)
    assert_matches_oracle(db, expected, eps=1, key=key)

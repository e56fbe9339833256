"""What an eps or an area means in each kind of coordinate system."""

import pytest
from oracle import cluster_table, fill_table, get_cluster_members, make_square

import dbscan_db
from dbscan_db import InputError

FEET_SRID = 2263  # New York State Plane


@pytest.mark.parametrize(
    ("srid", "kind", "gap", "sufficient_eps", "insufficient_eps"),
    [
        (4326, "geography", 0.001, "112", "111"),
        (4326, "geometry", 0.001, "0.112km", "365ft"),
        (4269, "geometry", 0.001, "0.07mi", "111m"),
        (4326, "geometry", 0.001, "0.001deg", "0.0009map"),
        (4326, "geometry", 0.001, "0.001map", "0"),
        (3857, "geometry", 100, "100map", "99map"),
        (32632, "geometry", 1100, "1.1km", "1099"),
        (FEET_SRID, "geometry", 100, "30.5m", "30.4m"),
        (FEET_SRID, "geometry", 100, "100", "99map"),
        (3413, "geometry", 100, "100", "99"),
        (0, "geometry", 100, "100", "99map"),
    ],
)
def test_eps_unit_is_converted(conn, srid, kind, gap, sufficient_eps, insufficient_eps):
    fill_table(conn, [0, gap], srid, kind=kind)
    assert get_cluster_members(cluster_table(conn, eps=sufficient_eps, min_points=2)) == [{1, 2}]
    assert get_cluster_members(cluster_table(conn, eps=insufficient_eps, min_points=2)) == []


@pytest.mark.parametrize(
    ("srid", "kind", "options", "message"),
    [
        (4326, "geometry", {"eps": "150"}, "150m for meters.*150map for degrees"),
        (3857, "geometry", {"eps": "150"}, "150m for meters.*150map for map units"),
        (900913, "geometry", {"eps": "150"}, "ambiguous"),
        (4326, "geography", {"eps": "150map"}, "measured in meters"),
        (0, "geometry", {"eps": "150m"}, "meters mean nothing"),
        (32632, "geometry", {"eps": "1deg"}, "not in degrees"),
        (4326, "geometry", {"eps": "1m", "three_d": True}, "one unit"),
        (32632, "geometry", {"eps": "1m", "three_d": True}, "id = 1 has no Z"),
        (4326, "geometry", {"eps": "1m", "metric": "manhattan"}, "points in a plane"),
        (32632, "geometry", {"eps": "1m", "min_area": "1ha"}, "no area"),
    ],
)
def test_options_incompatible_with_crs_are_rejected(conn, srid, kind, options, message):
    fill_table(conn, [0, 1], srid, kind=kind)
    with pytest.raises(InputError, match=message):
        dbscan_db.cluster(conn, "t", **options)


@pytest.mark.parametrize("strategy", ["block", "index"])
def test_error_names_invalid_row(conn, strategy):
    fill_table(conn, [(0, 0), (361, 0), (0, 0)], 4326)
    with pytest.raises(InputError, match="id = 2 lies outside"):
        dbscan_db.cluster(conn, "t", eps="1m", strategy=strategy)
    conn.execute("UPDATE t SET geom = ST_Point(0, 0, 3857) WHERE id = 2")
    with pytest.raises(InputError, match="id = 2 is not in SRID 4326"):
        dbscan_db.cluster(conn, "t", eps="1m", strategy=strategy)
    assert dbscan_db.cluster(conn, "t", eps="1m", where="id <> 2", strategy=strategy).rows == 2


def test_distortion_is_reported_past_one_percent(conn):
    fill_table(conn, [(500_000, 5e6)])
    assert "distorts" not in dbscan_db.cluster(conn, "t", eps=1).distance
    fill_table(conn, [(2_500_000, 5e6)])
    assert "distorts distances by up to 4.9%" in dbscan_db.cluster(conn, "t", eps=1).distance


@pytest.mark.parametrize(
    ("srid", "side", "attainable_area", "unattainable_area"),
    [
        (4326, 0.001, "2.46ha", "2.47ha"),
        (FEET_SRID, 100, "1858m2", "1859m2"),
        (32632, 1000, "2km2", "2000001"),
    ],
)
def test_min_area_unit_is_converted(conn, srid, side, attainable_area, unattainable_area):
    fill_table(conn, [make_square(0, 0, side), make_square(side, 0, side)], srid)
    assert get_cluster_members(cluster_table(conn, intersects=True, min_area=attainable_area)) == [{1, 2}]
    assert get_cluster_members(cluster_table(conn, intersects=True, min_area=unattainable_area)) == []


@pytest.mark.parametrize("strategy", ["block", "index"])
def test_standardize_equalizes_feature_scales(conn, strategy):
    values = {
        "small": ("float8", [0, 0, 1, 1, None]),
        "large": ("int", [0, 10, 1000, 1010, 5]),
        "same": ("int", [7] * 5),
    }
    fill_table(conn, [None] * 5, **values)
    options = {"features": "small,large,same", "eps": 0.1, "min_points": 2, "strategy": strategy}
    assert get_cluster_members(cluster_table(conn, **options)) == []
    assert get_cluster_members(cluster_table(conn, standardize=True, **options)) == [{1, 2}, {3, 4}]

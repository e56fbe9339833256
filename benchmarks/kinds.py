"""Kinds of table that the code was not tuned for: distributions of points, and table layouts."""

import numpy as np

from benchmarks import data

SIZES = (1_000, 100_000, 1_000_000)


def generate_uniform(count: int) -> np.ndarray:
    """Return uniform points, at a density that does not depend on `count`."""
    return data.ORIGIN + np.random.default_rng(1).uniform(0, 28 * count**0.5, (count, 2))


def generate_roads(count: int) -> np.ndarray:
    """Return points along straight roads, about 200 to a road."""
    rng = np.random.default_rng(2)
    starts = rng.uniform(0, 100 * count**0.5, (count // 200 + 1, 2))
    headings = rng.uniform(0, np.pi, count // 200 + 1)
    road = rng.integers(0, len(starts), count)
    along = np.c_[np.cos(headings), np.sin(headings)][road] * rng.uniform(0, 1500, (count, 1))
    return data.ORIGIN + starts[road] + along + rng.normal(0, 3, (count, 2))


def generate_duplicates(count: int) -> np.ndarray:
    """Return points with a skewed number of duplicates, about 50 on average."""
    rng = np.random.default_rng(3)
    weights = rng.lognormal(0, 1.5, distinct_count := count // 50 + 1)
    return data.generate_city(distinct_count, 3)[rng.choice(distinct_count, count, p=weights / weights.sum())]


def generate_world(count: int) -> np.ndarray:
    """Return longitudes and latitudes in towns around the world, about 500 to a town."""
    rng = np.random.default_rng(4)
    towns = rng.uniform((-179, -60), (179, 70), (count // 500 + 1, 2))
    return towns[rng.integers(0, len(towns), count)] + rng.normal(0, 0.002, (count, 2))


def generate_city(count: int) -> np.ndarray:
    """Return city points with a seed that the other suites do not use."""
    return data.generate_city(count, seed=5)


KINDS = {
    "uniform": (generate_uniform, {}),
    "along roads": (generate_roads, {}),
    "heavy duplicates": (generate_duplicates, {}),
    "world-wide lon/lat": (generate_world, {"srid": 4326, "column_type": "geometry(Point, 4326)"}),
    "world-wide geography": (generate_world, {"srid": 4326, "column_type": "geography(Point, 4326)"}),
    "text keys": (generate_city, {"key": "'row-' || md5(id::text)"}),
    "uuid keys": (generate_city, {"key": "md5(id::text)::uuid"}),
    "wide rows": (generate_city, {"columns": "repeat(md5(id::text), 25) AS notes"}),
}

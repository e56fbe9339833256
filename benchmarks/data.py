"""Generated inputs, and the tables that hold them."""

import numpy as np

from benchmarks.harness import Bench

SRID = 32616
ORIGIN = np.array([450_000.0, 4_600_000.0])


def generate_city(count: int, seed: int = 0, rows_per_square: int = 1_000_000) -> np.ndarray:
    """Return points in random order, 80% in Gaussian blobs and 20% uniform, of shape (count, 2).

    There are 500 blobs in a 100 km square. Beyond `rows_per_square` rows, the area grows at constant density.
    """
    rng = np.random.default_rng(seed)
    growth = max(count / rows_per_square, 1)
    side, blob_count, blob_row_count = 1e5 * growth**0.5, int(500 * growth), count * 4 // 5
    weights, sigmas = rng.lognormal(0, 1, blob_count), 250 * rng.lognormal(0, 0.6, blob_count)
    centers, blob_indices = (
        rng.uniform(0, side, (blob_count, 2)),
        rng.choice(blob_count, blob_row_count, p=weights / weights.sum()),
    )
    points = np.r_[
        centers[blob_indices] + rng.normal(size=(blob_row_count, 2)) * sigmas[blob_indices, None],
        rng.uniform(0, side, (count - blob_row_count, 2)),
    ]
    return ORIGIN + points[rng.permutation(count)]


def generate_blobs(count: int = 180_000) -> np.ndarray:
    """Return points in twelve blobs with sigma 15, spaced 1,000 apart."""
    rng = np.random.default_rng(0)
    blob_indices = rng.integers(0, 12, count)
    return ORIGIN + np.c_[blob_indices % 4, blob_indices // 4] * 1000 + rng.normal(0, 15, (count, 2))


def create_table(
    bench: Bench,
    name: str,
    points: np.ndarray,
    *,
    shape: str = "p",
    column_type: str = f"geometry(Point, {SRID})",
    srid: int = SRID,
    key: str = "id",
    columns: str = "",
) -> None:
    """Create a keyed, indexed, vacuumed table. `shape`, `key` and `columns` are SQL over `id` and the point `p`."""
    bench.execute(f"DROP TABLE IF EXISTS {name}", "CREATE TEMPORARY TABLE raw (id int8, x float8, y float8)")
    layout = np.dtype(
        [("n", ">i2"), ("a", ">i4"), ("id", ">i8"), ("b", ">i4"), ("x", ">f8"), ("c", ">i4"), ("y", ">f8")]
    )
    with bench.conn.cursor().copy("COPY raw FROM STDIN (FORMAT binary)") as copy:
        copy.write(b"PGCOPY\n\xff\r\n\0" + bytes(8))
        for start in range(0, len(points), 100_000):
            batch = points[start : start + 100_000]
            rows = np.empty(len(batch), layout)
            rows[:] = (3, 8, 0, 8, 0, 8, 0)
            rows["id"], (rows["x"], rows["y"]) = np.arange(len(batch)) + start + 1, batch.T
            copy.write(rows.tobytes())
        copy.write(b"\xff\xff")
    bench.execute(
        "SELECT setseed(0)",
        f"CREATE TABLE {name} AS SELECT {key} AS id, ({shape})::{column_type} AS geom {columns and ', ' + columns} "
        f"FROM raw, LATERAL (SELECT ST_SetSRID(ST_MakePoint(x, y), {srid}) AS p) point",
        "DROP TABLE raw",
        f"ALTER TABLE {name} ADD PRIMARY KEY (id)",
        f"CREATE INDEX ON {name} USING gist (geom)",
        f"VACUUM ANALYZE {name}",
        "CHECKPOINT",
    )


def create_footprint_table(bench: Bench, name: str, count: int, srid: int = SRID) -> None:
    """Create a table of octagons, 8 to 24 m across, centered on the points of `generate_city`."""
    shape = f"ST_Transform(ST_Buffer(p, 4 + 8 * random(), 2), {srid})"
    create_table(bench, name, generate_city(count), shape=shape, column_type=f"geometry(Polygon, {srid})")

"""A brute-force DBSCAN oracle. PostGIS tests every pair without an index, and Python builds the clusters."""

from collections import defaultdict
from unittest.mock import patch

import numpy as np

import dbscan_db
from dbscan_db.engine import memory
from dbscan_db.postgis.tiles.bounded import cluster_in_tiles

STRATEGIES = ("block", "index")
METRIC_SRID = 32632  # a regional projection


def fill_table(conn, shapes, srid=METRIC_SRID, *, kind="geometry", index=True, table="t", **columns):
    """Create `table` with keys 1, 2, 3. A shape is WKT, (x, y), a bare x or None; a column is (type, values)."""
    conn.execute(f"DROP TABLE IF EXISTS {table} CASCADE")
    extra = "".join(f", {name} {type_}" for name, (type_, _) in columns.items())
    conn.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, geom {kind}{extra})")
    with conn.cursor().copy(f"COPY {table} FROM STDIN") as copy:
        for k, shape in enumerate(shapes):
            text = None if shape is None else f"SRID={srid};{to_wkt(shape)}"
            copy.write_row([k + 1, text, *(values[k] for _, values in columns.values())])
    if index:
        conn.execute(f"CREATE INDEX ON {table} USING gist (geom)")


def to_wkt(shape):
    if isinstance(shape, str):
        return shape
    return f"POINT({' '.join(map(repr, map(float, shape if isinstance(shape, tuple) else (shape, 0))))})"


def make_square(x, y, side=1):
    return f"POLYGON(({x} {y},{x + side} {y},{x + side} {y + side},{x} {y + side},{x} {y}))"


def compute_expected_labels(
    conn,
    neighbor_condition,
    distance="0",
    *,
    min_points=1,
    weights=(),
    usable="NOT ST_IsEmpty(geom)",
    **options,
):
    """Return {key: (cluster id, role)} for a first run. `weights` holds (SQL, threshold) pairs."""
    key, table = options.get("key", "id"), options.get("table", "t")
    rows = f"(SELECT *, row_number() OVER (ORDER BY {key}) AS ordinal FROM {table} WHERE {options.get('where', 'true')})"
    values = "".join(f", ({weight})::numeric" for weight, _ in weights)
    keys = dict(conn.execute(f"SELECT ordinal, id FROM {rows} r").fetchall())
    rows = f"(SELECT * FROM {rows} r WHERE {usable} OFFSET 0)"
    row_weights = {ordinal: rest for ordinal, *rest in conn.execute(f"SELECT ordinal{values} FROM {rows} r")}
    neighbors = {ordinal: {ordinal: 0.0} for ordinal in row_weights}
    pairs = (
        f"SELECT a.ordinal, b.ordinal, {distance} FROM {rows} a, {rows} b "
        f"WHERE a.id <> b.id AND ({neighbor_condition}) IS TRUE"
    )
    for a, b, pair_distance in conn.execute(pairs):
        neighbors[a][b] = pair_distance

    def is_core(row):
        sums = (
            sum(row_weights[other][k] for other in neighbors[row]) >= threshold
            for k, (_, threshold) in enumerate(weights)
        )
        return len(neighbors[row]) >= min_points and all(sums)

    cores = set(filter(is_core, neighbors))
    cluster = {}
    for seed in sorted(cores):
        frontier = [] if seed in cluster else [seed]
        while frontier:
            row = frontier.pop()
            cluster[row] = seed
            frontier += [other for other in neighbors[row] if other in cores and other not in cluster]
    for row in [] if options.get("no_borders") else neighbors.keys() - cores:
        if candidates := [
            (pair_distance, other) for other, pair_distance in neighbors[row].items() if other in cores
        ]:
            cluster[row] = cluster[min(candidates)[1]]

    members = defaultdict(list)
    for row, seed in cluster.items():
        members[seed].append(row)
    labels = {keys[row]: (None, "noise" if row in neighbors else "skipped") for row in keys}
    retained_seeds = [
        seed for seed in sorted(members) if len(members[seed]) >= (options.get("min_cluster_size") or 0)
    ]
    for number, seed in enumerate(retained_seeds, 1):
        labels |= {keys[row]: (number, "core" if row in cores else "border") for row in members[seed]}
    return labels


def run_dbscan_oracle(distance_matrix, eps, weight, min_weight):
    """Return the core flags and cluster numbers of brute-force DBSCAN on `distance_matrix`."""
    is_neighbor = distance_matrix <= eps
    core, cluster = is_neighbor @ weight >= min_weight, np.full(len(distance_matrix), -1)
    for seed in np.flatnonzero(core):
        frontier, cluster_number = [seed] if cluster[seed] < 0 else [], cluster.max() + 1
        while len(frontier):
            cluster[frontier] = cluster_number
            frontier = np.flatnonzero(is_neighbor[frontier].any(axis=0) & core & (cluster < 0))
    core_distances = np.where(is_neighbor & core, distance_matrix, np.inf)
    return core, np.where(
        core | np.isinf(core_distances.min(axis=1)), cluster, cluster[core_distances.argmin(axis=1)]
    )


def cluster_table(conn, db=None, table="t", **options):
    """Run `cluster` into a new table, and return {key: (cluster id, role)}."""
    conn.execute("DROP TABLE IF EXISTS labels")
    dbscan_db.cluster(db or conn, table, into="labels", **options)
    rows = conn.execute(
        f"SELECT id, cluster_id, role FROM labels NATURAL JOIN (SELECT * FROM {table}) source"
    )
    return {key: (cluster, role) for key, cluster, role in rows}


def limit_tile_rows(rows):
    """Return a patch that limits the memory budget of a tile to about `rows` rows."""

    def cluster_with_limit(snapshot, output, budget_bytes):
        return cluster_in_tiles(
            snapshot,
            output,
            rows * memory.estimate_bytes_per_row(snapshot.source.request, snapshot.source.space),
        )

    return patch("dbscan_db.clustering.pipeline.cluster_in_tiles", cluster_with_limit)


def get_cluster_members(labels):
    """Return the clusters as sets of keys, in order of id."""
    members = defaultdict(set)
    for key, (cluster, _) in labels.items():
        if cluster:
            members[cluster].add(key)
    return [members[cluster] for cluster in sorted(members)]


def filter_by_role(labels, role):
    return {key for key, (_, row_role) in labels.items() if row_role == role}


def read_column(conn, name="cluster_id", table="t"):
    return [row[0] for row in conn.execute(f"SELECT {name} FROM {table} ORDER BY id")]

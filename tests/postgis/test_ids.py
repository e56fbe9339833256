"""Cluster ids across reruns, compared with a reference implementation."""

import random
from collections import Counter

import pytest
from oracle import compute_expected_labels, fill_table, read_column

import dbscan_db


def assign_expected_ids(old, first_run_labels, highest_id):
    """Return the expected labels and highest id. `first_run_labels` numbers clusters by smallest core key."""
    overlaps = Counter((old[key], new) for key, (new, _) in first_run_labels.items() if new and old.get(key))
    ids = {}
    for before, new in sorted(overlaps, key=lambda pair: (-overlaps[pair], pair)):
        if new not in ids and before not in ids.values():
            ids[new] = before
    for new in sorted({new for new, _ in first_run_labels.values() if new} - ids.keys()):
        highest_id += 1
        ids[new] = highest_id
    return {key: ids.get(new) for key, (new, _) in first_run_labels.items()}, highest_id


@pytest.mark.parametrize("output", [{}, {"into": "o"}, {"key": "id,twice", "role_column": "role"}])
@pytest.mark.parametrize("seed", range(3))
def test_ids_follow_the_largest_overlap(conn, seed, output):
    rng, labels, highest_id = random.Random(seed), {}, 0
    fill_table(
        conn,
        [rng.randint(0, 150) for _ in range(120)],
        twice=("int", range(120)),
        kept=("bool", [True] * 120),
    )
    for _ in range(6):
        first_run_labels = compute_expected_labels(
            conn, "ST_DWithin(a.geom, b.geom, 2)", "ST_Distance(a.geom, b.geom)", min_points=3, where="kept"
        )
        old, (labels, highest_id) = labels, assign_expected_ids(labels, first_run_labels, highest_id)
        result = dbscan_db.cluster(conn, "t", eps=2, min_points=3, where="kept", **output)
        actual = dict(conn.execute(f"SELECT id, cluster_id FROM {output.get('into', 't')}").fetchall())
        assert {key: label for key, label in actual.items() if label or key in first_run_labels} == labels
        if not output:
            assert result.written == sum(old.get(key) != labels.get(key) for key in actual)
        for key in rng.sample(range(1, 121), 25):
            change = "UPDATE t SET geom = ST_Point(%s, 0, 32632), kept = %s WHERE id = %s"
            conn.execute(change, [rng.randint(0, 150), rng.random() < 0.8, key])


def test_events_are_reported_and_ids_are_never_reused(conn):
    fill_table(conn, [0, 1, 2, 4, 5, 6, 50, 51, None])

    def rerun(change):
        conn.execute(change)
        return dbscan_db.cluster(conn, "t", eps=1, min_points=2).events

    assert rerun("SELECT").born == [1, 2, 3]
    assert rerun("UPDATE t SET geom = ST_Point(3, 0, 32632) WHERE id = 9").merged == {1: [2]}
    assert rerun("DELETE FROM t WHERE id = 9").split == {1: [4]}
    assert rerun("UPDATE t SET geom = NULL WHERE id IN (4, 5)").gone == [4]
    assert rerun("UPDATE t SET geom = ST_Point(90, 0, 32632) WHERE id IN (4, 5)").born == [5]
    assert read_column(conn) == [1, 1, 1, 5, 5, None, 3, 3]

"""Tests of the repair algorithm on random points in memory, which allows thousands of cases."""

import random

import numpy as np
import pytest

from dbscan_db.engine.density import Density
from dbscan_db.engine.ids import BORDER, CORE, NO_ROLE, NOISE
from dbscan_db.engine.partition import Pairs, Partition
from dbscan_db.jobs.incremental import repair


def compute_squared_distance(a, b):
    return (a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2


def find_neighbors(point, points):
    return [
        key
        for _, key in sorted(
            (compute_squared_distance(point, other), key)
            for key, other in points.items()
            if compute_squared_distance(point, other) <= 2
        )
    ]


def compute_expected_labels(points, min_points, min_cluster_size=1):
    """Return {key: (smallest core key or 0, role)} by the definition of DBSCAN."""
    neighbors = {key: find_neighbors(point, points) for key, point in points.items()}
    cores, label = {key for key in neighbors if len(neighbors[key]) >= min_points}, {}
    for seed in sorted(cores):
        frontier = [seed]
        while frontier:
            if (key := frontier.pop()) not in label:
                label[key] = seed
                frontier += cores.intersection(neighbors[key])
    label |= {
        key: next((label[o] for o in neighbors[key] if o in cores), 0) for key in neighbors.keys() - cores
    }
    return apply_min_cluster_size(
        {key: (label[key], CORE if key in cores else BORDER) for key in neighbors}, min_cluster_size
    )


def apply_min_cluster_size(labels, min_cluster_size):
    """Name each cluster by its smallest core key, and turn those below `min_cluster_size` into noise."""
    members = {}
    for key, (label, _) in sorted(labels.items()):
        members.setdefault(label, []).append(key)
    first = {
        label: next((key for key in keys if labels[key][1] == CORE), 0) for label, keys in members.items()
    }
    return {
        key: (first[label], role) if label and len(members[label]) >= min_cluster_size else (0, NOISE)
        for key, (label, role) in labels.items()
    }


class InMemoryReader:
    """A `NeighborhoodReader` over two dicts of points, which counts the seeds that it queries."""

    def __init__(self, before, after, min_points, min_cluster_size):
        self.min_points, self.min_cluster_size, self.after, self.seed_count = (
            min_points,
            min_cluster_size,
            after,
            0,
        )
        self.state = compute_expected_labels(before, min_points, min_cluster_size)
        self.changed = [key for key in after if before.get(key) != after[key]]
        self.old_rows = {-key: point for key, point in before.items() if after.get(key) != point}

    def rows(self, keys):
        past = [(0, NO_ROLE) if key in self.changed else self.state[abs(key)] for key in keys]
        label, role = np.array(past, np.int64).reshape(-1, 2).T
        return repair.RowStates(np.array(keys, np.int64), label, role, np.empty((len(keys), 0)))

    def pairs(self, seeds, points):
        pairs = [(seed, key) for seed in seeds for key in find_neighbors(points[seed], points) if key != seed]
        return np.array([seed for seed, _ in pairs], np.int64), self.rows([key for _, key in pairs])

    def build_density_rules(self, weights):
        return Density(self.min_points).build_rules(len(weights), [])

    def query_range(self, seeds):
        self.seed_count += len(seeds)
        return self.pairs(seeds.tolist(), self.after)

    def query_distances(self, seeds):
        seeds, neighbors = self.query_range(seeds)
        squared_distances = [
            compute_squared_distance(self.after[a], self.after[b])
            for a, b in zip(seeds, neighbors.ids, strict=True)
        ]
        return Pairs(seeds, neighbors.ids, np.array(squared_distances)).select(np.argsort(neighbors.ids))

    def cluster_subset(self, ids):
        points = {index + 1: self.after[key] for index, key in enumerate(ids.tolist())}
        labels = compute_expected_labels(points, self.min_points)
        label, role = np.array([labels[index + 1] for index in range(len(ids))]).T
        return Partition(role == CORE, label - 1)

    def run_repair(self):
        old_neighbors = self.pairs(self.old_rows, self.after | self.old_rows)
        repairing = repair.Repair(self, borders=True, minimum_size=self.min_cluster_size > 1)
        repaired = repairing.relabel_rows(
            self.rows(self.changed), self.rows(list(self.old_rows)), old_neighbors
        )
        successors = {0: 0} | {
            label: ("new", successor)
            for label, successor in zip(repaired.labels, repaired.successors, strict=True)
        }
        labels = {
            key: (successors.get(label, label), role)
            for key, (label, role) in self.state.items()
            if key in self.after
        }
        for key, core, cluster in zip(
            repaired.rows.ids.tolist(), repaired.core, repaired.cluster, strict=True
        ):
            labels[key] = (("new", cluster) if cluster >= 0 else 0, CORE if core else BORDER)
        return apply_min_cluster_size(labels, self.min_cluster_size)


@pytest.mark.parametrize("seed", range(6))
def test_a_repair_equals_the_definition(seed, monkeypatch):
    monkeypatch.setattr(repair, "MIN_CORES_FOR_RECOUNT", 1 if seed % 2 else 64)
    rng = random.Random(seed)
    for _ in range(200):
        width, height = rng.choice([(8, 8), (30, 0), (20, 2), (11, 7)])

        def generate_point(width=width, height=height):
            return rng.randint(0, width), rng.randint(0, height)

        before = {key: generate_point() for key in range(1, rng.randint(2, 60))}
        after = dict(before)
        for key in rng.sample(range(1, 70), rng.choice([1, 3, 8, 20])):
            if after.pop(key, None) is None or rng.random() < 0.3:
                after[key] = generate_point()
        min_points, min_cluster_size = rng.randint(1, 5), rng.choice([1, 1, 5, 9])
        assert InMemoryReader(
            before, after, min_points, min_cluster_size
        ).run_repair() == compute_expected_labels(after, min_points, min_cluster_size)


def test_edit_inside_large_cluster_queries_only_nearby_rows():
    before = {1 + 25 * x + y: (x, y) for x in range(25) for y in range(25)}
    after = {key: point for key, point in before.items() if point not in [(5, 5), (19, 17)]} | {999: (12, 12)}
    reader = InMemoryReader(before, after, 4, 1)
    assert reader.run_repair() == compute_expected_labels(after, 4)
    assert reader.seed_count < 20


def test_split_traverses_only_the_smaller_side():
    before = {key: (key, 0) for key in range(1, 400)}
    after = {key: point for key, point in before.items() if key != 20}
    reader = InMemoryReader(before, after, 2, 1)
    assert reader.run_repair() == compute_expected_labels(after, 2)
    assert reader.seed_count < 45

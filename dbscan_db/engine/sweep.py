"""DBSCAN at many settings of eps and min points, sharing what they have in common.

All settings walk one tree. At each eps, one count of neighbors serves every min points. A core stays a core as eps
grows, and linked cores stay linked, so each setting starts from the one before it.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from dbscan_db.engine.block import BlockIndex
from dbscan_db.engine.density import Density, DensityRule
from dbscan_db.engine.kernels.jit import BoolArray, IntArray, ThreadPool
from dbscan_db.engine.partition import Partition
from dbscan_db.engine.problem import Problem
from dbscan_db.progress import track_step, use_listener

type PartitionVisitor[T] = Callable[[Partition, IntArray | slice], T]
"""Takes a partition of the rows in some order, and the index that puts its arrays in key order."""


def sweep_settings[T](
    problem: Problem,
    eps: Sequence[float],
    min_points: Sequence[int],
    visit: PartitionVisitor[T],
    *,
    borders: bool = True,
) -> list[list[T]]:
    """Return the result of `visit` for each setting, indexed by `eps` and then `min_points`. Both must ascend."""
    if problem.create_index or not problem.neighborhood.uses_block_index or not len(problem.rows.ids):
        densities = [problem.density._replace(min_points=threshold) for threshold in min_points]
        return [
            [
                visit(
                    replace(problem.replace_eps(radius), density=density).run_dbscan(borders=borders),
                    slice(None),
                )
                for density in densities
            ]
            for radius in eps
        ]

    tree = _SweepIndex(problem.replace_eps(eps[len(eps) // 2]))
    counts, deficit = [], np.full(len(problem.rows.ids), min_points[-1] - 1)
    weight_rules = Density(1, problem.density.thresholds).build_rules(len(deficit), problem.rows.weights)
    for radius in eps:
        count, deficit = tree.copy_for_problem(problem.replace_eps(radius)).count_neighbors(
            deficit, min_points[-1], weight_rules if problem.density.thresholds else []
        )
        counts.append(count)

    # Links that are carried over join far parts of the tree, so threads take settings rather than parts.
    single_threaded = replace(problem, threads=ThreadPool(1, problem.threads.check_canceled))
    runs = np.array_split(np.arange(len(eps)), min(len(eps), -(-problem.threads.count // len(min_points))))
    chains = [(threshold, run.tolist()) for run in runs for threshold in min_points]

    def run_chain(chain: tuple[int, list[int]]) -> list[tuple[tuple[int, int], T]]:
        (threshold, run), parent, results = chain, np.arange(len(deficit)), []
        with use_listener(None):
            for k in run:
                partition = tree.copy_for_problem(single_threaded.replace_eps(eps[k])).expand_from(
                    parent, counts[k] >= threshold, borders
                )
                results.append(((k, threshold), visit(partition, tree.tree_indices)))
                advance(1)
        return results

    with track_step("Trying settings", len(eps) * len(min_points)) as advance:
        results = dict(pair for pairs in problem.threads.map(run_chain, chains) for pair in pairs)
    return [[results[k, threshold] for threshold in min_points] for k in range(len(eps))]


class _SweepIndex(BlockIndex):
    """A block index whose tree is shared by all settings. Its results stay in tree order."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(
            problem.neighborhood.build_kernel_input(problem.rows), problem.build_verifier(), problem.threads
        )
        self.tree_indices = self._tree_indices

    def copy_for_problem(self, problem: Problem) -> Self:
        """Return a copy that shares the tree, with the eps and threads of `problem`."""
        other, (inner_radius, outer_radius) = copy(self), problem.neighborhood.radius_bounds
        other._bounds = self._bounds._replace(inner_radius=inner_radius, outer_radius=outer_radius)
        other._verifier, other._threads = problem.build_verifier(), problem.threads
        return other

    def count_neighbors(
        self, deficit: IntArray, max_count: int, weight_rules: list[DensityRule]
    ) -> tuple[IntArray, IntArray]:
        """Return each neighborhood's size, and the `deficit` to use at the next larger eps.

        A size is capped at `max_count`, and is 0 where `weight_rules` fail.
        """
        remaining = self._compute_tree_deficit(np.ones(len(deficit), np.int64), deficit.copy())
        count = (max_count - remaining).astype(np.min_scalar_type(max_count))
        if weight_rules:
            count[~self.find_cores(weight_rules)[self._rows]] = 0
        return count, np.where(remaining > 0, deficit, 0)

    def expand_from(self, parent: IntArray, core: BoolArray, borders: bool) -> Partition:
        """Return this setting's partition, adding its links in place to `parent`, those of a stricter setting."""
        self._link_cores(core, parent)
        return Partition(core, self._assign_borders(core, parent) if borders else np.where(core, parent, -1))

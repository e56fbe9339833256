"""DBSCAN in memory: a dual-tree traversal decides the certain pairs, and a pair verifier the rest."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.density import DensityRule, subtract_weights
from dbscan_db.engine.kernels import disjoint_set
from dbscan_db.engine.kernels.distance import DistanceBounds
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray, ThreadPool
from dbscan_db.engine.kernels.oriented_boxes import compute_oriented_boxes
from dbscan_db.engine.kernels.shapes import ShapeArrays
from dbscan_db.engine.kernels.tree import build_tree, schedule_node_ranges
from dbscan_db.engine.kernels.walk import (
    BORDERS,
    CORES,
    LINKS,
    NODE,
    RIVALS,
    UNCERTAIN_PAIR_COUNT,
    WalkCursor,
    WalkState,
    walk_node_pairs,
)
from dbscan_db.engine.partition import Pairs, PairVerifier, Partition, concatenate_pairs, select_nearest_pairs
from dbscan_db.progress import track_step

MAX_UNCERTAIN_PAIRS = 2**16  # per call of the pair verifier


class KernelInput(NamedTuple):
    """Rows as the kernels take them: an array for each dimension of `bounds`."""

    bounds: DistanceBounds
    low: list[FloatArray]
    high: list[FloatArray]
    """The upper corner of each shape's bounding box; empty for points."""
    shapes: ShapeArrays | None = None


class BlockIndex:
    """A k-d tree over rows in memory, with the phases of DBSCAN.

    Public methods take arrays in key order, and private ones in tree order. Where no pair is certain, a probing
    pass precedes each traversal. Its few verified pairs decide most rows of a dense region, which the traversal
    would otherwise verify pair by pair.
    """

    def __init__(self, kernel_input: KernelInput, verifier: PairVerifier, threads: ThreadPool) -> None:
        self._bounds, self.shapes, self._verifier, self._threads = (
            kernel_input.bounds,
            kernel_input.shapes,
            verifier,
            threads,
        )
        # A cell should be as many neighborhoods wide in time as it is in space.
        eps = max(float(self._bounds.to_distance(self._bounds.outer_radius)), 1e-9)
        scale = np.array([1 / eps] * self._bounds.dims + list(1 / np.maximum(self._bounds.limits, 1e-100)))
        self._tree = build_tree(kernel_input.low, kernel_input.high, scale, threads)
        self._rows = self._tree.items[:, -1].astype(np.int64)
        self._tree_indices = np.empty_like(self._rows)
        self._tree_indices[self._rows] = np.arange(len(self._rows))
        self._oriented_boxes = compute_oriented_boxes(self._tree, kernel_input.shapes)
        self._tasks = schedule_node_ranges(self._tree, threads)

    def find_cores(self, rules: Sequence[DensityRule]) -> BoolArray:
        """Return a mask of the rows that satisfy all `rules`."""
        in_tree_order = (DensityRule(weight[self._rows], total) for weight, total in rules)
        core = np.logical_and.reduce(
            [self._compute_tree_deficit(rule.weight, rule.deficit) == 0 for rule in in_tree_order]
        )
        return core[self._tree_indices]

    def compute_deficit(self, weight: IntArray, deficit: IntArray) -> IntArray:
        """Return each row's `deficit` minus the `weight` of its neighbors, clamped at 0."""
        return self._compute_tree_deficit(weight[self._rows], deficit[self._rows])[self._tree_indices]

    def _compute_tree_deficit(self, weight: IntArray, deficit: IntArray) -> IntArray:
        """Subtract the `weight` of each row's neighbors from `deficit` in place, and return it."""

        def resolve_pairs(seed: IntArray, neighbor: IntArray) -> None:
            has_deficit = deficit[seed] > 0
            neighbors = self._verify_pairs(seed[has_deficit], neighbor[has_deficit])
            subtract_weights(deficit, neighbors.seed, weight[neighbors.neighbor])

        if self._bounds.inner_radius < 0:
            initial_deficit = deficit.copy()
            self._traverse("Probing for cores", CORES, resolve_pairs, True, weight=weight, deficit=deficit)
            deficit[deficit > 0] = initial_deficit[deficit > 0]
        self._traverse("Finding cores", CORES, resolve_pairs, weight=weight, deficit=deficit)
        return deficit

    def find_nearest_cores(self, selected: BoolArray, core: BoolArray) -> Pairs:
        """Pair each `selected` row with its nearest neighboring core, if any, by the verifier's distance."""
        candidates = [Pairs(_EMPTY_INTS, _EMPTY_INTS, np.empty(0))]

        def resolve_pairs(seed: IntArray, neighbor: IntArray) -> None:
            candidates.append(
                select_nearest_pairs(self._verifier(self._rows[seed], self._rows[neighbor], distances=True))
            )

        self._traverse(
            "Settling ties", RIVALS, resolve_pairs, selected=selected[self._rows], core=core[self._rows]
        )
        return select_nearest_pairs(concatenate_pairs(candidates))

    def expand_clusters(self, core: BoolArray, *, borders: bool) -> Partition:
        """Link neighboring cores into clusters, and attach the border rows if `borders` is set."""
        tree_core = core[self._rows]
        parent = self._link_cores(tree_core, np.arange(len(core)))
        cluster = self._assign_borders(tree_core, parent) if borders else np.where(tree_core, parent, -1)
        return Partition(core, cluster[self._tree_indices])

    def attach_borders(self, core: BoolArray, cluster: IntArray) -> IntArray:
        """Return `cluster` with each non-core row assigned to its nearest core's cluster, or -1 for noise."""
        return self._assign_borders(core[self._rows], cluster[self._rows])[self._tree_indices]

    def _link_cores(self, core: BoolArray, parent: IntArray) -> IntArray:
        """Add the links between neighboring cores to the disjoint set `parent` in place, and return it."""

        def resolve_pairs(seed: IntArray, neighbor: IntArray) -> None:
            unlinked = disjoint_set.find_unlinked_pairs(parent, seed, neighbor)
            disjoint_set.union_pairs(parent, *self._verify_pairs(seed[unlinked], neighbor[unlinked])[:2])

        if self._bounds.inner_radius < 0:
            self._traverse("Probing for links", LINKS, resolve_pairs, True, core=core, parent=parent)
        self._traverse("Linking cores", LINKS, resolve_pairs, core=core, parent=parent)
        disjoint_set.compress_paths(parent)
        return parent

    def _assign_borders(self, core: BoolArray, parent: IntArray) -> IntArray:
        """Return each row's cluster: `parent` for a core, the nearest core's for a border, or -1."""
        distance_bounds, cluster, bounds = (
            self._bounds,
            np.where(core, parent, -1),
            np.full((len(core), 3), np.inf),
        )
        shared: dict[str, Any] = {
            "core": core,
            "parent": parent,
            "search_radius": np.full(len(self._tree.left), np.inf),
        }
        self._traverse(
            "Attaching borders", BORDERS, None, selected=~core, nearest=cluster, bounds=bounds, **shared
        )

        # Where a second cluster may be as near, or the first may be beyond eps, the pair verifier decides.
        borders = np.flatnonzero(~core & (cluster >= 0))
        _, rival_bound, upper_bound = bounds[borders].T
        tolerance = float(
            distance_bounds.to_distance(distance_bounds.outer_radius)
            - distance_bounds.to_distance(max(distance_bounds.inner_radius, 0))
        )
        contested = borders[
            (upper_bound > distance_bounds.inner_radius)
            | (
                distance_bounds.to_distance(rival_bound)
                <= distance_bounds.to_distance(upper_bound) + tolerance
            )
        ]
        if len(contested):
            selected = np.zeros_like(core)
            selected[contested], cluster[contested] = True, -1
            best = self.find_nearest_cores(selected[self._tree_indices], core[self._tree_indices])
            cluster[self._tree_indices[best.seed]] = parent[self._tree_indices[best.neighbor]]
        return cluster

    def _verify_pairs(self, seed: IntArray, neighbor: IntArray) -> Pairs:
        """Return the pairs that the verifier accepts, as tree indices."""
        neighbors = self._verifier(self._rows[seed], self._rows[neighbor])
        return neighbors._replace(
            seed=self._tree_indices[neighbors.seed], neighbor=self._tree_indices[neighbors.neighbor]
        )

    def _traverse(
        self,
        description: str,
        phase: int,
        resolve_pairs: Callable[[IntArray, IntArray], None] | None,
        probing: bool = False,
        **arrays: Any,
    ) -> None:
        """Run one `phase` of the traversal on all threads, passing uncertain pairs to `resolve_pairs`.

        `arrays` are the fields of `WalkState` that the phase uses.
        """
        tree = self._tree
        total, first = np.empty((2, len(tree.left)), np.int64)
        state = _EMPTY_STATE._replace(
            total=total, first_unsettled=first, oriented_boxes=self._oriented_boxes, **arrays
        )

        def create_cursor(node: int) -> WalkCursor:
            stack, uncertain, scratch = (
                np.empty((n, 2), np.int64) for n in (2 * tree.depth + 3, MAX_UNCERTAIN_PAIRS, 128)
            )
            return WalkCursor(np.array([node, 0, 0, probing], np.int64), stack, uncertain, scratch)

        def walk_nodes(nodes: range) -> IntArray:
            """Traverse `nodes`. Return the uncertain pairs that are too few for a verifier call of their own."""
            cursor = create_cursor(nodes.start)
            while cursor.position[NODE] < nodes.stop:
                self._threads.check_canceled()
                before = cursor.position[NODE]
                walk_node_pairs(phase, tree, self._bounds, self.shapes, state, cursor, nodes.stop)
                advance(int(cursor.position[NODE] - before))
                if resolve_pairs and cursor.position[UNCERTAIN_PAIR_COUNT] > MAX_UNCERTAIN_PAIRS // (
                    2 if cursor.position[NODE] < nodes.stop else 32
                ):
                    resolve_pairs(*cursor.uncertain_pairs[: cursor.position[UNCERTAIN_PAIR_COUNT]].T.copy())
                    cursor.position[UNCERTAIN_PAIR_COUNT] = 0
            return cursor.uncertain_pairs[: cursor.position[UNCERTAIN_PAIR_COUNT]].copy()

        # Compile here, where Ctrl-C can interrupt it.
        walk_node_pairs(phase, tree, self._bounds, self.shapes, state, create_cursor(0), 0)
        with track_step(description, len(tree.left)) as advance:
            uncertain = np.concatenate(
                [pairs for runs in self._tasks for pairs in self._threads.map(walk_nodes, runs)]
            )
            for start in range(0, len(uncertain) if resolve_pairs else 0, MAX_UNCERTAIN_PAIRS):
                resolve_pairs(*uncertain[start : start + MAX_UNCERTAIN_PAIRS].T.copy())  # type: ignore[misc]


_EMPTY_INTS, _EMPTY_BOOLS = np.empty(0, np.int64), np.empty(0, np.bool_)
_EMPTY_STATE = WalkState(
    _EMPTY_INTS,
    _EMPTY_INTS,
    _EMPTY_BOOLS,
    _EMPTY_INTS,
    _EMPTY_BOOLS,
    _EMPTY_INTS,
    np.empty((0, 3)),
    _EMPTY_INTS,
    _EMPTY_INTS,
    np.empty(0),
    np.empty((0, 6)),
)


MIN_DUPLICATE_COUNT = 8  # smaller groups are not worth finding


class DuplicateGroups(NamedTuple):
    """The representative of each group of identical rows, and the group of each row."""

    representatives: IntArray
    """The row with the smallest key in each group, in order. A row with no duplicate is its own group."""
    group_indices: IntArray

    def aggregate_rule(self, rule: DensityRule) -> DensityRule:
        """Return `rule` for the representatives, each with the total weight of its group."""
        weight = np.zeros(len(self.representatives), np.int64)
        # The integer sum may overflow, but only where the floating-point sum is far over the total.
        np.add.at(weight, self.group_indices, rule.weight)
        exceeds_total = np.bincount(self.group_indices, rule.weight) > 2.0 * rule.total
        return DensityRule(np.where(exceeds_total, rule.total, np.minimum(weight, rule.total)), rule.total)


def find_duplicate_shapes(rows: Dataset, kernel_input: KernelInput) -> DuplicateGroups | None:
    """Group identical shapes, or return None if no bounding box repeats over `MIN_DUPLICATE_COUNT` times.

    WKB is compared only for rows with such a bounding box.
    """
    if kernel_input.shapes is None:
        return None
    box_hash = sum(axis * np.sqrt(2.0 + k) for k, axis in enumerate([*kernel_input.low, *kernel_input.high]))
    sorted_hashes = np.sort(box_hash)
    frequent_hashes = sorted_hashes[MIN_DUPLICATE_COUNT:][
        sorted_hashes[MIN_DUPLICATE_COUNT:] == sorted_hashes[:-MIN_DUPLICATE_COUNT]
    ]
    if not len(frequent_hashes):
        return None
    candidates, representative = (
        np.flatnonzero(np.isin(box_hash, frequent_hashes)),
        np.arange(len(sorted_hashes)),
    )
    starts, stops = (kernel_input.shapes.offset[rows.wkb_indices[candidates] + k].tolist() for k in (0, 1))
    extra_columns = (axis[candidates].tolist() for axis in (rows.time, rows.group) if axis is not None)
    first_rows: dict[tuple[object, ...], int] = {}
    representative[candidates] = [
        first_rows.setdefault((rows.wkb[start:stop], *extra_values), row)
        for row, start, stop, *extra_values in zip(
            candidates.tolist(), starts, stops, *extra_columns, strict=True
        )
    ]
    return DuplicateGroups(*np.unique(representative, return_inverse=True))

"""Cluster selection of HDBSCAN* (Campello, Moulavi and Sander): the most stable DBSCAN* clusters over all eps.

Density is the inverse of distance. Mutual reachability often ties, as between a row and all denser rows around it.
The shorter edge is then removed last, so a row between two clusters joins the nearer. Edges that still tie are
removed together, as in the paper, so the result does not depend on which minimum spanning tree was found.
"""

from typing import NamedTuple

import numpy as np

from dbscan_db.engine.kernels import disjoint_set
from dbscan_db.engine.kernels.jit import BoolArray, FloatArray, IntArray, ThreadPool, jit_no_alloc
from dbscan_db.engine.kernels.spanning import Edges

TILT = 2.0**-32
"""The fraction of an edge's plain distance that is added to its weight, to break ties."""


class SelectionOptions(NamedTuple):
    """The options that determine which clusters of the hierarchy are selected."""

    min_size: int
    leaves: bool = False
    """Whether to select the leaf clusters instead of those with the greatest excess of mass."""
    allow_single: bool = False
    merge_within: float = 0.0
    """A split at this distance or less does not count; 0 for none."""
    eps: float = np.inf
    """Clusters and memberships that exist only beyond this distance are ignored."""


class Hierarchy(NamedTuple):
    """The condensed tree before selection. Parents precede children, and cluster 0 is a sentinel above the roots."""

    cluster_parent: IntArray
    birth_density: FloatArray
    row_parent: IntArray
    """The innermost cluster of each row."""
    exit_density: FloatArray
    """The density at which each row leaves that cluster."""


class Membership(NamedTuple):
    """Cluster membership, as arrays of shape (n,)."""

    cluster: IntArray
    """-1 for noise."""
    strength: FloatArray
    max_distance: FloatArray
    """The largest mutual reachability at which a row joins this row's cluster; 0 for noise."""
    hierarchy: Hierarchy


class _Dendrogram(NamedTuple):
    """A single-linkage tree: the rows, then a node for each edge by weight. Each group's root is its own parent."""

    parent: IntArray
    size: IntArray
    """0 for a node that splits at its parent's density; the parent inherits its children."""
    density: FloatArray
    """The density at which the node splits. After condensing, that at which a node below `min_size` left its cluster."""
    cluster: IntArray


class _CondensedTree(NamedTuple):
    """The condensed tree, parents first. Cluster 0 is a sentinel, whose children are whole groups."""

    parent: IntArray
    birth: FloatArray
    death: FloatArray
    stability: FloatArray


def select_clusters(
    edges: Edges, row_count: int, selection: SelectionOptions, threads: ThreadPool
) -> Membership:
    """Condense the hierarchy of `edges` and return each row's membership in the selected clusters.

    `edges` spans each group of the `row_count` rows. Its weights are distances, not raised ones.
    """
    edges = edges.select(np.argsort(edges.weight))
    with np.errstate(divide="ignore"):
        density = np.r_[np.full(row_count, np.nan), 1 / edges.weight]
        min_density, merge_density = 1 / (np.array([selection.eps, selection.merge_within]) * (1 + 2 * TILT))
    node_count = len(density)
    dendrogram = _Dendrogram(
        np.arange(node_count), np.ones(node_count, np.int64), density, np.zeros(node_count, np.int64)
    )
    threads.check_canceled()
    _build_dendrogram(edges.first, edges.second, np.arange(row_count), np.arange(row_count), dendrogram)
    threads.check_canceled()
    max_cluster_count = 2 * (row_count // selection.min_size) + 1
    condensed = _CondensedTree(
        np.zeros(max_cluster_count, np.int64),
        np.zeros(max_cluster_count),
        np.zeros(max_cluster_count),
        np.zeros(max_cluster_count),
    )
    cluster_count = _condense_dendrogram(
        dendrogram, selection.min_size, min_density, np.zeros(node_count, np.int64), condensed
    )
    parent, birth, death = (
        condensed.parent[:cluster_count],
        condensed.birth[:cluster_count],
        condensed.death[:cluster_count],
    )

    is_selected = np.bincount(parent, minlength=cluster_count) == 0
    if not selection.leaves:
        _select_by_excess_of_mass(condensed, np.zeros(cluster_count), is_selected)
    if selection.merge_within:
        is_selected |= death >= merge_density
    is_selected &= (death >= min_density) & ((parent > 0) | selection.allow_single)
    selected_ancestor = np.where(is_selected, np.arange(cluster_count), -1)
    selected_ancestor[0] = -1
    _propagate_selection(parent, selected_ancestor)

    # A root cluster has no birth density to bound its membership, so it uses the hdbscan package's threshold.
    density_threshold = np.maximum(
        np.where(parent > 0, birth, merge_density if selection.merge_within else death), min_density
    )
    cluster, exit_density = selected_ancestor[dendrogram.cluster[:row_count]], density[:row_count]
    is_member = (cluster >= 0) & (exit_density >= density_threshold[cluster])
    strength = np.divide(
        exit_density, death[cluster], out=np.ones(row_count), where=exit_density < death[cluster]
    )
    with np.errstate(divide="ignore"):
        max_distance = np.where(is_member, 1 / density_threshold[cluster], 0.0)
    # Rounding removes the effect of TILT.
    return Membership(
        np.where(is_member, cluster, -1),
        np.where(is_member, strength.round(6), 0.0),
        max_distance,
        Hierarchy(parent, birth, dendrogram.cluster[:row_count], exit_density),
    )


@jit_no_alloc
def _build_dendrogram(
    first: IntArray, second: IntArray, components: IntArray, top_node: IntArray, dendrogram: _Dendrogram
) -> None:
    """Fill `dendrogram` by single linkage over the edges (`first`, `second`), which are sorted by weight."""
    for k in range(len(first)):
        a, b, node = (
            disjoint_set.find_root(components, first[k]),
            disjoint_set.find_root(components, second[k]),
            len(components) + k,
        )
        dendrogram.parent[top_node[a]] = dendrogram.parent[top_node[b]] = node
        dendrogram.size[node] = dendrogram.size[top_node[a]] + dendrogram.size[top_node[b]]
        disjoint_set.union_sets(components, a, b)
        top_node[a] = top_node[b] = node


@jit_no_alloc
def _condense_dendrogram(
    dendrogram: _Dendrogram,
    min_size: int,
    min_density: float,
    large_child_count: IntArray,
    condensed: _CondensedTree,
) -> int:
    """Fill `condensed` and return its cluster count.

    A cluster splits where it has two or more children of at least `min_size` rows; smaller children only leave it.
    Densities below `min_density` add nothing to stability.
    """
    top_down = range(len(dendrogram.size) - 1, -1, -1)
    for node in top_down:
        parent = dendrogram.parent[node]
        if parent == node:
            continue
        if not dendrogram.size[parent]:
            parent = dendrogram.parent[node] = dendrogram.parent[parent]
        if dendrogram.density[node] == dendrogram.density[parent]:
            dendrogram.size[node] = 0
        large_child_count[parent] += dendrogram.size[node] >= min_size
    cluster_count = 1
    for node in top_down:
        parent, size = dendrogram.parent[node], dendrogram.size[node]
        if parent == node:
            if size >= min_size:
                dendrogram.cluster[node], condensed.birth[cluster_count] = cluster_count, min_density
                cluster_count += 1
            continue
        cluster, density = dendrogram.cluster[parent], dendrogram.density[parent]
        dendrogram.cluster[node] = cluster
        if size < min_size:
            dendrogram.density[node] = density
        if (
            not size
            or dendrogram.size[parent] < min_size
            or (size >= min_size and large_child_count[parent] == 1)
        ):
            continue
        if density > condensed.birth[cluster]:
            condensed.stability[cluster] += size * (density - condensed.birth[cluster])
        condensed.death[cluster] = max(condensed.death[cluster], density)
        if size >= min_size:
            dendrogram.cluster[node], condensed.parent[cluster_count], condensed.birth[cluster_count] = (
                cluster_count,
                cluster,
                max(density, min_density),
            )
            cluster_count += 1
    return cluster_count


@jit_no_alloc
def _select_by_excess_of_mass(
    condensed: _CondensedTree, descendant_stability: FloatArray, is_selected: BoolArray
) -> None:
    """Select each cluster that is at least as stable as the best selection among its descendants."""
    for cluster in range(len(is_selected) - 1, 0, -1):
        is_selected[cluster] = condensed.stability[cluster] >= descendant_stability[cluster]
        descendant_stability[condensed.parent[cluster]] += max(
            condensed.stability[cluster], descendant_stability[cluster]
        )


@jit_no_alloc
def _propagate_selection(parent: IntArray, selected_ancestor: IntArray) -> None:
    """Assign each cluster to its outermost selected ancestor."""
    for cluster in range(1, len(selected_ancestor)):
        if selected_ancestor[parent[cluster]] >= 0:
            selected_ancestor[cluster] = selected_ancestor[parent[cluster]]

"""Union-find on an array `parent` of shape (n,). The root of a set is its smallest member."""

import numpy as np

from dbscan_db.engine.kernels.jit import BoolArray, IntArray, jit_cached, jit_inline, jit_no_alloc


@jit_inline
def find_root(parent: IntArray, i: int) -> int:
    """Return the root of the set of `i`, with path halving."""
    while parent[i] != i:
        parent[i] = parent[parent[i]]
        i = parent[i]
    return i


@jit_inline
def union_sets(parent: IntArray, i: int, j: int) -> None:
    """Merge the sets of `i` and `j`."""
    i, j = find_root(parent, i), find_root(parent, j)
    parent[max(i, j)] = min(i, j)


@jit_no_alloc
def union_pairs(parent: IntArray, first: IntArray, second: IntArray) -> None:
    """Merge the sets of `first[k]` and `second[k]` for every k."""
    for k in range(len(first)):
        union_sets(parent, first[k], second[k])


@jit_no_alloc
def compress_paths(parent: IntArray) -> None:
    """Point every member directly at its root."""
    for i in range(len(parent)):
        parent[i] = parent[parent[i]]


@jit_cached
def find_unlinked_pairs(parent: IntArray, first: IntArray, second: IntArray) -> BoolArray:
    """Return, for every k, whether `first[k]` and `second[k]` are in different sets."""
    is_unlinked = np.empty(len(first), np.bool_)
    for k in range(len(first)):
        is_unlinked[k] = find_root(parent, first[k]) != find_root(parent, second[k])
    return is_unlinked

"""Evaluation of many combinations of `eps` and `min_points` on one read of the rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from dbscan_db import units
from dbscan_db.engine import ids, memory
from dbscan_db.engine import sweep as engine
from dbscan_db.engine.kernels.jit import IntArray
from dbscan_db.engine.neighborhoods import build_geometry_neighborhood
from dbscan_db.engine.partition import Partition
from dbscan_db.engine.request import Request, get_declared_options
from dbscan_db.errors import InputError
from dbscan_db.result import DataFrame, format_html_table, to_dataframe
from dbscan_db.sources.base import Source

MAX_SETTINGS = 1000
_OTHER_ACCEPTED_OPTIONS = ("no_borders", "min_cluster_size", "workers", "timeout", "memory")


@dataclass(frozen=True)
class Setting:
    """The row counts that `cluster` would give at one `eps` and `min_points`."""

    eps: str
    min_points: int
    clusters: int
    core: int
    border: int
    noise: int
    largest: int
    """The size of the largest cluster."""

    def compute_fraction(self, row_count: int) -> float:
        """Return `row_count` as a fraction of the rows that are not skipped."""
        return row_count / max(self.core + self.border + self.noise, 1)


@dataclass(frozen=True)
class Sweep:
    """The result of `sweep`."""

    database: str
    source: str
    rows: int
    """The number of rows, including skipped ones."""
    skipped: int
    trials: list[Setting]
    """Sorted by `eps`, and then by `min_points`."""
    file: str | None = None

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable values."""
        return asdict(self)

    def to_frame(self) -> DataFrame:
        """Return a DataFrame with each setting's counts, and its fractions of noise and of the largest cluster."""
        return to_dataframe(
            asdict(trial)
            | {
                "noise_share": trial.compute_fraction(trial.noise),
                "largest_share": trial.compute_fraction(trial.largest),
            }
            for trial in self.trials
        )

    def _format_cells(self) -> list[list[str]]:
        return [["eps", "min points", "clusters", "core", "noise", "largest"]] + [
            [
                t.eps,
                f"{t.min_points:,}",
                f"{t.clusters:,}",
                *(f"{t.compute_fraction(n):.1%}" for n in (t.core, t.noise, t.largest)),
            ]
            for t in self.trials
        ]

    def __repr__(self) -> str:
        return "\n".join("".join(f"{cell:>12}" for cell in line) for line in self._format_cells())

    def _repr_html_(self) -> str:
        return format_html_table(self._format_cells())


def check_sweep_options(options: Mapping[str, Any]) -> None:
    """Raise InputError for options that do not apply to plain DBSCAN."""
    for name, option in get_declared_options().items():
        is_accepted = option.section in ("rows", "neighborhood", "density") or name in _OTHER_ACCEPTED_OPTIONS
        if not is_accepted and options.get(name) not in (None, option.default):
            raise InputError(f"sweep only counts what plain DBSCAN finds; give `{name}` to cluster.")


def evaluate_settings(
    source: Source,
    eps: Mapping[float, str],
    min_points: Sequence[int],
    partitions: list[Partition] | None = None,
) -> list[Setting]:
    """Return the counts for each combination of `eps`, which maps ascending values to text, and `min_points`.

    If `partitions` is a list, each setting's partition is appended to it, with rows in key order.
    """
    options, min_size = source.request.clusters, source.request.clusters.min_cluster_size or 1

    def count_rows(partition: Partition, order: IntArray | slice) -> tuple[list[Any], Partition | None]:
        sizes = np.bincount(partition.cluster + 1, minlength=1)[1:]
        is_large_enough = sizes >= min_size
        core_count = np.count_nonzero(
            is_large_enough[partition.cluster[partition.core]] if min_size > 1 else partition.core
        )
        sizes = sizes[is_large_enough]
        counts: list[Any] = [
            len(sizes),
            core_count,
            sizes.sum() - core_count,
            len(partition.core) - sizes.sum(),
            sizes.max(initial=0),
        ]
        if partitions is None:
            return counts, None
        partition = Partition(partition.core[order], partition.cluster[order])
        return counts, partition._replace(cluster=ids.renumber_clusters(partition, min_size).astype(np.int32))

    results = engine.sweep_settings(
        source.problem, list(eps), min_points, count_rows, borders=not options.no_borders
    )
    if partitions is not None:
        partitions += [partition for eps_results in results for _, partition in eps_results if partition]
    return [
        Setting(eps_text, threshold, *map(int, counts))
        for eps_text, eps_results in zip(eps.values(), results, strict=True)
        for threshold, (counts, _) in zip(min_points, eps_results, strict=True)
    ]


def run_sweep(
    source: Source,
    eps_texts: list[str],
    min_points_values: list[Any],
    partitions: list[Partition] | None = None,
) -> Sweep:
    """Check the memory budget, and evaluate every setting. `partitions` is that of `evaluate_settings`."""
    neighborhood = source.neighborhood
    # Memory is needed for one setting per thread, the counts of each eps, and all labels if a page is drawn.
    extra_bytes_per_row = 80 * (source.request.execution.workers or 4) + 2 * len(eps_texts)
    extra_bytes_per_row += 0 if partitions is None else 250 + 16 * len(eps_texts) * len(min_points_values)
    required_bytes = source.row_count * (
        memory.estimate_bytes_per_row(source.request, neighborhood) + extra_bytes_per_row
    )
    memory.require_memory("A sweep", required_bytes, memory.get_memory_budget(source.request))

    def parse_eps(eps: str) -> float:
        if not neighborhood.crs:
            return units.parse_length("`eps`", eps).value
        return build_geometry_neighborhood(
            Request.from_options(eps=eps),
            neighborhood.crs,
            points=neighborhood.points_only,
            geography=neighborhood.on_spheroid,
        ).max_distance

    thresholds = [threshold or source.request.min_points for threshold in min_points_values]
    trials = evaluate_settings(source, {parse_eps(eps): eps for eps in eps_texts}, thresholds, partitions)
    skipped = source.row_count - trials[0].core - trials[0].border - trials[0].noise
    return Sweep(source.database, source.name, source.row_count, skipped, trials)


def parse_settings(eps: Any, min_points: Any) -> tuple[list[str], list[Any]]:
    """Validate `eps` and `min_points`, and return the distinct values of each in ascending order."""

    def to_list(value: Any) -> list[Any]:
        if isinstance(value, str):
            return [part.strip() for part in value.split(",")]
        return list(value) if isinstance(value, Iterable) else [value]

    lengths = {units.parse_length("`eps`", value): str(value) for value in to_list(eps)}
    if len({length.unit for length in lengths}) > 1:
        raise InputError(
            "The values of `eps` have different kinds of unit; give each its own, as in `eps='50m,100m,1km'`."
        )
    parsed = (int(n) if isinstance(n, str) and n.isdecimal() else n for n in to_list(min_points))
    thresholds = {Request.from_options(min_points=n).density.min_points for n in parsed}
    if not lengths or not thresholds:
        raise InputError("`eps` and `min_points` cannot be empty; give at least one value.")
    if None in thresholds and len(thresholds) > 1:
        raise InputError("`min_points` cannot hold None; give whole numbers.")
    if (setting_count := len(lengths) * len(thresholds)) > MAX_SETTINGS:
        raise InputError(
            f"A sweep takes up to {MAX_SETTINGS:,} settings, but `eps` and `min_points` make {setting_count:,}; "
            "give fewer values."
        )
    return [lengths[length] for length in sorted(lengths)], sorted(
        thresholds, key=lambda threshold: threshold or 0
    )

"""The scene and the document of a clustering, and the document of a sweep."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbscan_db.analysis.k_distance import KDistanceSample, find_unsupported_reason
from dbscan_db.analysis.quality import measure_quality
from dbscan_db.analysis.sweep import Setting
from dbscan_db.clustering import Clustering
from dbscan_db.engine import memory
from dbscan_db.engine.dataset import Dataset
from dbscan_db.engine.ids import BORDER, CORE, NO_ROLE, NOISE, Labels
from dbscan_db.engine.kernels.jit import FloatArray, IntArray
from dbscan_db.engine.partition import Partition
from dbscan_db.engine.problem import Problem
from dbscan_db.engine.summary import OutlineBuilder
from dbscan_db.errors import InputError
from dbscan_db.progress import track_step
from dbscan_db.reports import formatting
from dbscan_db.reports.document import Document, ReportColumn, Slider, Step
from dbscan_db.reports.plane import Coordinates, Paths
from dbscan_db.reports.scene import Labeling, SceneLayer, build_scene
from dbscan_db.sources import Source, TableSource
from dbscan_db.units import format_count

MAX_ROWS = 30_000_000
MAX_TEXT_KEYS = 400_000  # more would seldom fit in the page
# Memory beyond that of a run: measured peaks, rounded up, with a cluster for every two rows.
_FIXED_BYTES = 112 * 2**20
_BYTES_PER_ROW = 150
_SHAPE_MEMORY_FACTOR = 16
_BYTES_PER_TEXT_KEY = 200
_MAX_SWEEP_LABELS = 10_000_000  # drawn rows times settings


def load_display_problem(clustering: Clustering, purpose: str) -> tuple[Problem, Coordinates]:
    """Return the usable rows of `clustering` with the geometry that a map shows, and their coordinate system.

    Raise InputError, naming `purpose`, if there is no such geometry, or the rows exceed `MAX_ROWS` or the memory budget.
    """
    source, request = clustering.source, clustering.request
    display = source.to_display()
    if not display.neighborhood.has_distance:
        raise InputError(f"{source.name} has no single geometry column to map; cluster it with `geom`.")
    if source.row_count > MAX_ROWS:
        raise InputError(
            f"{purpose} takes up to {MAX_ROWS:,} rows, and {source.name} has {source.row_count:,}; "
            "map the clusters from a `summary` table instead."
        )
    required_bytes = _FIXED_BYTES + source.row_count * (
        memory.estimate_bytes_per_row(request, source.neighborhood) + _BYTES_PER_ROW
    )
    required_bytes += 0 if source.ids_are_keys else _BYTES_PER_TEXT_KEY * min(source.row_count, MAX_TEXT_KEYS)
    memory.require_memory(purpose, required_bytes, budget := memory.get_memory_budget(request))
    clustering.read_with(display)
    problem = display.problem
    memory.require_memory(purpose, required_bytes + _SHAPE_MEMORY_FACTOR * len(problem.rows.wkb), budget)
    if not (crs := display.neighborhood.crs):
        return problem, Coordinates(axes=formatting.format_axis_labels(source.request))
    surface = OutlineBuilder(source.neighborhood, crs).surface
    surface = surface._replace(check=problem.threads.check_canceled)
    return problem, Coordinates.from_crs(crs, source.neighborhood.on_spheroid, surface)


def build_cluster_document(
    clustering: Clustering, title: str | None, credit: str, names: Mapping[int, str], *, for_page: bool
) -> tuple[Document, dict[str, int]]:
    """Return the document of `clustering`, and its counts of rows, clusters, core, border and noise.

    Keys, quality and the k-distance curve are computed only if `for_page`. Raise InputError if no row can be drawn.
    """
    source, request, neighborhood = clustering.source, clustering.request, clustering.source.neighborhood
    problem, coordinates = load_display_problem(clustering, "A report")
    rows = problem.rows
    labels = clustering.resolve_roles(rows.ids)
    role_counts = np.bincount(labels.role, minlength=NOISE + 1).tolist()
    if role_counts[NO_ROLE] == len(labels.ids):
        raise InputError(
            f"{clustering.name} has no row to put on a map; run cluster on rows with a geometry."
        )
    is_geometry = not neighborhood.feature_count
    has_curve = (
        for_page
        and clustering.has_all_rows
        and not ("predicate" in clustering.unknown_options or find_unsupported_reason(request, neighborhood))
    )
    labeling = Labeling(labels.cluster, labels.role)
    tasks: list[Callable[[], Any]] = [
        lambda: build_scene(Paths.from_dataset(rows), [labeling], coordinates, outlined=is_geometry),
        lambda: KDistanceSample(source, request.min_points).curve if has_curve else None,
        lambda: (
            measure_quality(clustering, with_dbcv=False) if for_page and neighborhood.has_distance else None
        ),
    ]
    with track_step("Drawing the map"):
        scene, curve, quality = problem.threads.map(lambda task: task(), tasks)

    (layer,), noise = scene.layers, _count_noise(clustering, role_counts[NOISE])
    counts = {"clusters": len(layer.ids), "core": role_counts[CORE], "border": role_counts[BORDER]}
    counts |= {"rows": role_counts[CORE] + role_counts[BORDER] + (noise or 0), "noise": noise or 0}
    newer_count = max(role_counts[NOISE] - counts["noise"], 0)
    is_noise_certain = clustering.has_roles or (clustering.role_counts and not newer_count)
    groups, regrouped_count = _build_group_columns(source, rows, labels)
    time = None
    if rows.time is not None:
        time = formatting.build_time_column(request.neighborhood.time or "", rows.time, source.time_type)
    weights = rows.weights[0] if request.density.weight else None
    details = _build_detail_columns(weights, labels, layer, groups, time, names)
    if is_geometry:
        meters = 1 if coordinates.surface.spheroid else coordinates.meters
        details.insert(0, formatting.build_area_column(layer.areas, meters))
    short_name = source.snapshot.source.table.name.name if isinstance(source, TableSource) else source.name
    document = Document(
        title=title or f"Clusters in {short_name}",
        credit=credit,
        scene=scene,
        steps=[Step.from_counts(formatting.format_subtitle(clustering), counts | {"noise": noise})],
        details=details,
        unlabeled="Noise" if is_noise_certain else "Noise, or newer than the run",
        groups=[column._replace(values=column.values[scene.drawn]) for column in groups],
        time=time and time._replace(values=time.values[scene.drawn]),
        key=", ".join(source.key_names) or "row",
        keys=_read_keys(source, labels.ids[scene.drawn]) if for_page else None,
        parameters=formatting.format_parameters(clustering),
        notes=scene.notes
        + _describe_changes(clustering, role_counts, regrouped_count)
        + formatting.build_notes(
            clustering, role_counts[NO_ROLE], newer_count, source.row_count - len(labels.ids)
        ),
        eps=neighborhood.eps,
        curve=curve if curve and len(curve.distances) else None,
        reachability=_get_reachability(clustering.labels, clustering.measures),
        quality=quality,
    )
    return document, counts


def _count_noise(clustering: Clustering, unlabeled_count: int) -> int | None:
    """Return the run's noise count, or None if it is unknown.

    Without stored roles, `unlabeled_count` also includes the rows that were inserted after the run.
    """
    run_counts = clustering.role_counts
    if clustering.has_roles or not run_counts:
        return unlabeled_count if clustering.has_all_rows else None
    return min(run_counts["noise"], unlabeled_count) if clustering.has_all_rows else run_counts["noise"]


def _describe_changes(clustering: Clustering, role_counts: list[int], regrouped_count: int) -> list[str]:
    """Return a note if the rows differ from the run's. `role_counts` counts the usable rows that remain."""
    run_counts = clustering.role_counts or {}
    clustered_count = run_counts.get("core", 0) + run_counts.get("border", 0)
    missing_count = max(clustered_count - role_counts[CORE] - role_counts[BORDER], 0)
    if clustering.has_all_rows:
        missing_count += max(run_counts.get("noise", 0) - role_counts[NOISE], 0)
    changes = []
    if regrouped_count:
        changes.append(f"{format_count(regrouped_count, 'row')} moved to another group")
    if missing_count:
        changes.append(f"{format_count(missing_count, 'row')} deleted or no longer usable")
    if not changes and run_counts.get("core", role_counts[CORE]) != role_counts[CORE]:
        changes.append(f"{format_count(role_counts[CORE], 'core row')} instead of {run_counts['core']:,}")
    if not changes:
        return []
    verb = "cluster" if clustering.source.database else "labels"
    return [
        f"Rows have changed since the run: {', and '.join(changes)}. Run {verb} again to update the labels."
    ]


def _get_reachability(stored_labels: Labels, measures: list[str]) -> tuple[FloatArray, IntArray] | None:
    """Return the reachabilities and cluster ids in OPTICS order, or None if they were not stored."""
    values_by_measure = dict(zip(measures, stored_labels.measures.T, strict=True))
    if not {"ordering", "reachability"} <= set(values_by_measure):
        return None
    order = np.argsort(values_by_measure["ordering"])[: np.isfinite(values_by_measure["ordering"]).sum()]
    return (values_by_measure["reachability"][order], stored_labels.cluster[order]) if len(order) else None


def _read_keys(source: Source, ids: IntArray) -> IntArray | list[Any] | None:
    """Return the keys of the rows `ids`: as integers if the page can pack them, or else as text.

    Return None for more than `MAX_TEXT_KEYS` non-integer keys.
    """
    if not source.ids_are_keys:
        return source.read_texts(None, ids) if len(ids) <= MAX_TEXT_KEYS else None
    return ids if ids.min() > -(2**30) and ids.max() < 2**30 else list(map(str, ids.tolist()))


def _build_group_columns(source: Source, rows: Dataset, labels: Labels) -> tuple[list[ReportColumn], int]:
    """Return each row's groups as of the run, and the count of rows whose group has changed since."""
    if rows.group is None:
        return [], 0
    _, first, group_indices = np.unique(rows.group, return_index=True, return_inverse=True)
    group_indices, regrouped_count = restore_groups(group_indices, labels.cluster)
    used_groups, group_indices = np.unique(group_indices, return_inverse=True)
    columns = []
    for name in source.group_names:
        group_column = formatting.build_text_column(
            name, source.read_texts(name, rows.ids[first[used_groups]])
        )
        columns.append(group_column._replace(values=group_column.values[group_indices]))
    return columns, regrouped_count


def restore_groups(groups: IntArray, cluster_ids: IntArray) -> tuple[IntArray, int]:
    """Assign each clustered row the group of more than half of its cluster's rows, where there is such a group.

    A run puts only rows of one group in a cluster, so any other row was updated later. Also return the
    smallest number of updates that explains `groups`. Both arrays are by row; `cluster_ids` is 0 for noise.
    """
    members = np.flatnonzero(cluster_ids)
    _, clusters, sizes = np.unique(cluster_ids[members], return_inverse=True, return_counts=True)
    group_count = int(groups.max(initial=0)) + 1
    pairs, pair_sizes = np.unique(clusters * group_count + groups[members], return_counts=True)
    pair_clusters, pair_groups = np.divmod(pairs, group_count)
    is_majority = 2 * pair_sizes > sizes[pair_clusters]
    majority_groups, largest_sizes = np.full(len(sizes), -1), np.zeros_like(sizes)
    majority_groups[pair_clusters[is_majority]] = pair_groups[is_majority]
    np.maximum.at(largest_sizes, pair_clusters, pair_sizes)
    restored = groups.copy()
    restored[members] = np.where(majority_groups[clusters] < 0, groups[members], majority_groups[clusters])
    return restored, int(len(members) - largest_sizes.sum())


def _build_detail_columns(
    weights: FloatArray | None,
    labels: Labels,
    layer: SceneLayer,
    groups: list[ReportColumn],
    time: ReportColumn | None,
    names: Mapping[int, str],
) -> list[ReportColumn]:
    """Return the columns by cluster that apply: name, groups, total weight, start and end."""
    members = np.flatnonzero(labels.cluster)
    cluster_indices = layer.find_indices(labels.cluster[members])
    columns = []

    def aggregate_by_cluster(values: NDArray[Any], combine: np.ufunc, start: float) -> FloatArray:
        totals = np.full(len(layer.ids), start)
        combine.at(totals, cluster_indices, values[members].astype(np.float64))
        return totals

    if names:
        columns.append(
            formatting.build_text_column(
                "Name", [str(names.get(label, "")) for label in layer.ids.tolist()], blank=""
            )
        )
    for column in groups:  # blank for a cluster whose rows disagree
        low, high = (
            aggregate_by_cluster(column.values, np.minimum, np.inf),
            aggregate_by_cluster(column.values, np.maximum, 0.0),
        )
        columns.append(column._replace(values=np.where(low == high, low, np.nan)))
    if weights is not None:
        columns.append(ReportColumn("Weight", aggregate_by_cluster(weights, np.add, 0.0)))
    if time:
        columns.append(
            time._replace(heading="Start", values=aggregate_by_cluster(time.values, np.minimum, np.inf))
        )
        columns.append(
            time._replace(heading="End", values=aggregate_by_cluster(time.values, np.maximum, -np.inf))
        )
    return columns


def build_sweep_document(
    source: Source,
    trials: list[Setting],
    partitions: list[Partition],
    title: str | None,
    credit: str,
    *,
    shell: bool,
) -> Document:
    """Return a document with one step for each of `trials`, whose results are `partitions`.

    Raise InputError if there are no rows, or if the page cannot show the neighborhood.
    """
    request = source.request
    neighborhood = source.neighborhood
    rows = source.problem.rows
    if not len(rows.ids):
        raise InputError(f"There is no row to put on a map in {source.name}.")
    if neighborhood.index_only_feature:
        raise InputError(f"A page cannot show {neighborhood.index_only_feature}; leave the file out.")
    labelings = [
        Labeling(cluster + 1, np.where(cluster < 0, NOISE, np.where(core, CORE, BORDER)).astype(np.int8))
        for core, cluster, _ in partitions
    ]
    coordinates = (
        Coordinates.from_crs(neighborhood.crs, neighborhood.on_spheroid)
        if neighborhood.crs
        else Coordinates(axes=formatting.format_axis_labels(request))
    )
    scene = build_scene(
        Paths.from_dataset(rows),
        labelings,
        coordinates,
        outlined=False,
        max_rows=_MAX_SWEEP_LABELS // len(trials),
    )

    steps = []
    for trial in trials:
        subtitle = formatting.describe_core_rule(request, trial.eps, trial.min_points)
        step = Step.from_counts(subtitle, asdict(trial) | {"rows": len(rows.ids)})
        step.statistics["in the largest"] = f"{trial.compute_fraction(trial.largest):.1%}"
        setting = {"eps": trial.eps, "min_points": trial.min_points}
        # A file for each setting, so that no command fails on the output of another.
        output = re.sub(r"[^\w.+-]", "", f"labeled_{trial.eps}_{trial.min_points}.gpkg")
        steps.append(
            step._replace(command=source.format_command(setting, hide_sql=True, shell=shell, output=output))
        )
    labels_by_option = {
        "eps": [*dict.fromkeys(trial.eps for trial in trials)],
        "min points": [*dict.fromkeys(f"{trial.min_points:,}" for trial in trials)],
    }
    return Document(
        title=title or f"Choosing eps for {source.name}",
        credit=credit,
        scene=scene,
        steps=steps,
        sliders=[
            Slider(name, labels, (len(labels) - 1) // 2, name.replace(" ", "_"), labels)
            for name, labels in labels_by_option.items()
            if len(labels) > 1
        ],
        parameters={name: ", ".join(labels) for name, labels in labels_by_option.items()},
        notes=scene.notes + formatting.describe_omissions(request, len(rows.skipped)),
    )

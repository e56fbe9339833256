"""Selection of eps from the k-distance graph."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from decimal import ROUND_CEILING, Context
from typing import Any

import numpy as np

from dbscan_db.analysis.k_distance import KDistanceCurve, KDistanceSample, find_unsupported_reason
from dbscan_db.analysis.sweep import evaluate_settings
from dbscan_db.engine.kernels.jit import FloatArray
from dbscan_db.engine.nearest import MAX_TREE_DIMENSIONS
from dbscan_db.engine.request import Request, get_declared_options
from dbscan_db.errors import InputError
from dbscan_db.result import DataFrame, format_html_table, to_dataframe
from dbscan_db.sources.base import Source

MAX_COUNTED_POINTS = 200_000
MAX_COUNTED_SHAPES = 10_000  # also applies to high-dimensional features
_MAX_CHEAP_MIN_POINTS = 16  # the cost of sampling is quadratic in min_points
_TRIAL_FACTORS = (0.5, 0.7, 1.4, 2)
_DUPLICATES_NOTE = (
    "Most rows have enough duplicates to be cores at any eps, so the curve counts each place once."
)
_TOUCHING_NOTE = (
    "Most shapes touch enough others to be cores, so the curve leaves touching ones out; "
    "consider `intersects` in place of `eps`."
)


@dataclass(frozen=True)
class Trial:
    """The outcome of one eps, in fractions of the rows that are not skipped."""

    eps: str
    clusters: int | None
    """None for a large table, where the fractions are estimates."""
    core: float
    noise: float
    largest: float | None = None
    """The fraction of rows in the largest cluster; None for a large table."""


@dataclass(frozen=True)
class Suggestion:
    """The result of `suggest`."""

    database: str
    table: str
    eps: str
    """The suggested value with its unit, in the form that `eps` accepts."""
    value: float
    """The suggested value in the curve's unit."""
    min_points: int
    reason: str
    trials: list[Trial]
    """The suggestion and some values around it."""
    command: str
    """The command to run next, quoted for a POSIX shell; for a frame or a query, the call."""
    notes: list[str]
    curve: KDistanceCurve = field(repr=False)

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable values, with the curve at each percentile."""
        curve = self.curve
        distances = np.quantile(curve.distances, np.linspace(1, 0, 101)).tolist()
        curve_fields = {
            "unit": curve.unit,
            "rows": curve.rows,
            "seeds": len(curve.distances),
            "curve": distances,
        }
        return vars(self) | {"trials": list(map(asdict, self.trials))} | curve_fields

    def to_frame(self) -> DataFrame:
        """Return a DataFrame with one row per trial."""
        return to_dataframe(map(asdict, self.trials))

    def format_cells(self) -> list[list[str]]:
        """Return the trials as table cells with a header row. The last column marks the suggestion."""
        is_exact = self.trials[0].clusters is not None
        decimals = 1 if is_exact else 0
        lines = [
            ["eps", "clusters", "core", "noise", "largest", ""]
            if is_exact
            else ["eps", "core", "noise", "(estimated)"]
        ]
        for trial in self.trials:
            percentages = [
                f"{fraction:.{decimals}%}"
                for fraction in (trial.core, trial.noise, trial.largest)
                if fraction is not None
            ]
            clusters = [f"{trial.clusters:,}"] if is_exact else []
            lines.append(
                [trial.eps, *clusters, *percentages, f"<- {self.reason}" if trial.eps == self.eps else ""]
            )
        return lines

    def _repr_html_(self) -> str:
        return format_html_table(self.format_cells(), *self.notes, self.command)


def build_suggestion(source: Source, noise_fraction: float | None, *, shell: bool = False) -> Suggestion:
    """Choose eps for `noise_fraction`, or at the knee if that is None, and evaluate nearby values.

    `shell` is that of `Source.format_command`.
    """
    if unsupported_reason := find_unsupported_reason(source.request, source.neighborhood):
        raise InputError(unsupported_reason)
    min_points, notes = source.request.min_points, []
    sample = KDistanceSample(
        source, min_points, thorough=noise_fraction is not None or min_points > _MAX_CHEAP_MIN_POINTS
    )
    curve = sample.curve
    if not len(curve.distances):
        prefix = "Every group of " if source.request.rows.group_by else ""
        raise InputError(
            f"{prefix}{source.name} has fewer than {curve.min_points} usable rows, so there is no distance to measure; "
            "lower `min_points`, or choose more rows."
        )
    if noise_fraction is None:
        reason, digits = "the knee of the curve", 2
        if np.mean(curve.distances == 0) > 0.5:
            curve, value = compute_deduplicated_curve(source, min_points)
            notes.append(_DUPLICATES_NOTE if source.neighborhood.points_only else _TOUCHING_NOTE)
        else:
            value = find_knee(curve.distances)
    else:
        reason, digits = f"for {noise_fraction * 100:.4g}% noise", 3
        value = find_eps_for_noise(source, sample, noise_fraction)
        if not value:
            gaps = sample.distances[(sample.distances > 0) & (sample.distances < np.inf)]
            value = (
                gaps.min() / 2 if len(gaps) else compute_deduplicated_curve(source, 2)[0].distances[-1] / 2
            )
            notes.append("Rows that coincide or touch already leave less noise than that, at any eps.")
    value = round_up(value, digits)
    values = sorted({value, *(float(f"{value * factor:.2g}") for factor in _TRIAL_FACTORS)})
    trials = evaluate_trials(source, sample, {eps: _format_eps(eps, curve.unit) for eps in values})
    notes += _build_size_notes(trials, trials[values.index(value)])
    eps_text = _format_eps(value, curve.unit)
    return Suggestion(
        database=source.database,
        table=source.name,
        eps=eps_text,
        value=value,
        min_points=min_points,
        reason=reason,
        trials=trials,
        command=source.format_command({"eps": eps_text, "min_points": min_points}, shell=shell),
        notes=notes,
        curve=curve,
    )


def can_count_exactly(source: Source) -> bool:
    """Return whether `source` has few enough rows to cluster at each candidate eps."""
    neighborhood = source.neighborhood
    return source.row_count <= (
        MAX_COUNTED_POINTS
        if neighborhood.points_only and neighborhood.feature_count <= MAX_TREE_DIMENSIONS
        else MAX_COUNTED_SHAPES
    )


def evaluate_trials(source: Source, sample: KDistanceSample, values: Mapping[float, str]) -> list[Trial]:
    """Return a trial for each of `values`, which maps ascending eps values to their text."""
    if can_count_exactly(source):
        return [
            Trial(
                setting.eps,
                setting.clusters,
                *map(setting.compute_fraction, (setting.core, setting.noise, setting.largest)),
            )
            for setting in evaluate_settings(source, values, [source.request.min_points])
        ]
    if source.request.min_points == 1:
        return [Trial(eps_text, None, 1.0, 0.0) for eps_text in values.values()]
    membership_eps = sample.compute_membership_eps(np.array(list(values)))
    return [
        Trial(
            eps_text, None, float(np.mean(sample.core_distances <= eps)), float(np.mean(membership_eps > eps))
        )
        for eps, eps_text in values.items()
    ]


def _format_eps(eps: float, unit: str) -> str:
    if unit != "m":
        return f"{eps:.12g}"
    return f"{eps:.12g}m" if eps < 10_000 else f"{eps / 1000:.12g}km"


def _build_size_notes(trials: list[Trial], suggested: Trial) -> list[str]:
    """Return advice if cluster sizes are unknown, or if one cluster has more than half of the rows."""
    if suggested.largest is None:
        values = ",".join(trial.eps for trial in trials)
        return [f"To count the clusters and see how large they get, run sweep with `eps={values!r}`."]
    if suggested.largest <= 0.5:
        return []
    smaller = [
        trial.eps
        for trial in trials
        if trial.clusters and (trial.largest or 0) <= 0.5 and trial.core < suggested.core
    ]
    fix = f"try `eps={smaller[-1]!r}`" if smaller else "try a smaller `eps`"
    return [
        f"At {suggested.eps}, one cluster holds {suggested.largest:.0%} of the rows. "
        f"To find the dense spots within it, {fix} or a higher `min_points`, and compare them with sweep."
    ]


def parse_noise_fraction(noise: str | float | None) -> float | None:
    """Parse "10%" or 0.1 as a fraction. Raise InputError unless it is in [0, 1)."""
    if noise is None:
        return None
    text = str(noise).strip()
    try:
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        fraction = -1
    if not 0 <= fraction < 1:
        raise InputError(f"`noise` cannot be {text!r}; give a share below 100%, such as 10% or 0.1.")
    return fraction


def check_suggest_options(request: Request, noise_fraction: float | None) -> None:
    """Raise InputError for options that `suggest` does not accept."""
    provided = request.get_options()
    for name in provided:
        if name == "eps" or get_declared_options()[name].section in ("clusters", "output"):
            raise InputError(f"suggest takes no `{name}`; give that to cluster.")
    if noise_fraction is not None and request.min_points == 1:
        raise InputError("At `min_points=1` no row is noise; raise it, or leave `noise` out.")


def find_knee(distances: FloatArray) -> float:
    """Return the knee of the sorted `distances`: the point farthest below the chord of their upper half.

    The scale is logarithmic and the top 1% is excluded, so that a few outliers cannot raise the result.
    """
    ascending = np.sort(distances[distances > 0])
    ascending = ascending[(len(ascending) - 1) // 2 : len(ascending) - len(ascending) // 100]
    log_distances = np.log(ascending)
    return float(
        ascending[np.argmax(np.linspace(log_distances[0], log_distances[-1], len(ascending)) - log_distances)]
    )


def find_eps_for_noise(source: Source, sample: KDistanceSample, noise_fraction: float) -> float:
    """Return the smallest eps that leaves at most `noise_fraction` of the rows as noise."""
    # A sample of shapes is small, so if clustering is cheap, bisect on exact counts, bounded by the quantile.
    high = float(np.quantile(sample.core_distances, 1 - noise_fraction, method="inverted_cdf"))
    if (
        can_count_exactly(source)
        and sample.sampled
        and not source.neighborhood.points_only
        and 0 < high < np.inf
    ):
        low, high = 0.0, 2 * high

        def meets_target(eps: float) -> bool:
            return evaluate_trials(source, sample, {eps: ""})[0].noise <= noise_fraction

        if meets_target(high):
            for _ in range(9):
                middle = (low + high) / 2
                low, high = (low, middle) if meets_target(middle) else (middle, high)
            return high
    membership_eps = sample.compute_membership_eps()
    value = float(np.quantile(membership_eps, 1 - noise_fraction, method="inverted_cdf"))
    if value == np.inf:
        raise InputError(
            f"{np.mean(membership_eps == np.inf):.1%} of the rows are in groups too small for a cluster; "
            "give a higher `noise`, or a lower `min_points`."
        )
    return value


def compute_deduplicated_curve(source: Source, min_points: int) -> tuple[KDistanceCurve, float]:
    """Return the curve without coincident rows, and its knee.

    With too few distinct locations, return an eps that separates them. Raise InputError if all rows coincide.
    """
    curve = KDistanceSample(source, min_points, skip_coincident=True).curve
    if curve.distances.any():
        return curve, find_knee(curve.distances)
    curve = KDistanceSample(source, 2, skip_coincident=True).curve
    if curve.distances.any():
        return curve, curve.distances[curve.distances > 0][-1] / 2
    raise InputError(
        f"The rows of {source.name} all coincide or touch, so every eps gives the same clusters; "
        "run cluster with `eps=0`."
    )


def round_up(value: float, digits: int) -> float:
    """Round `value` strictly up to `digits` significant digits, so rows at exactly that distance stay neighbors."""
    return float(Context(digits, ROUND_CEILING).create_decimal_from_float(float(value) * (1 + 1e-6)))

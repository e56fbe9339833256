"""The request, with validation across its sections, and the registry of all options."""

from dataclasses import dataclass, fields
from functools import cache
from typing import Any, Self

from dbscan_db.engine.methods import Method, get_methods
from dbscan_db.errors import InputError
from dbscan_db.options.declaration import Option, iter_declared_options, validate_options
from dbscan_db.options.sections import (
    ClusterOptions,
    DensityOptions,
    NeighborhoodOptions,
    OutputOptions,
    RowOptions,
    RunOptions,
)

_UNSUPPORTED_BY_STEP = {
    "max_width": dict.fromkeys(
        ("intersects", "predicate", "weight", "min_area"), "goes by distances and counts"
    ),
    "accuracy": dict.fromkeys(
        ("intersects", "predicate", "features", "min_area"), "moves points on the ground"
    ),
}
"""For each postprocessing step, which runs on all rows at once: the options that it rejects, with the reason."""
_CONFIDENCE_MEASURE = {"confidence": "the share of trials that kept the row's label"}


@dataclass(frozen=True)
class Request:
    """The validated options of one run, in sections."""

    rows: RowOptions
    neighborhood: NeighborhoodOptions
    density: DensityOptions
    clusters: ClusterOptions
    output: OutputOptions
    execution: RunOptions
    method: Method
    """The method, with its method-specific options."""

    def __post_init__(self) -> None:
        if self.neighborhood.features and (self.rows.geom or self.density.min_area):
            raise InputError(
                "`features` replaces the geometry, so `geom` and `min_area` do not apply; drop one side."
            )
        method, provided = self.method, self.get_options()
        method.check_request(self)
        method_option = f"`method={method.name!r}`"
        restrictions = [
            (method_option, method.unsupported_options),
            *((f"`{name}`", _UNSUPPORTED_BY_STEP[name]) for name in self.postprocessing_steps),
        ]
        if in_memory_option := self.in_memory_option:
            restrictions.append(
                (in_memory_option, dict.fromkeys(("strategy", "scheduler"), "has one way to run, in memory"))
            )
        if not method.uses_range_queries:
            restrictions.append((method_option, {"max_width": "has no one eps to lower"}))
        for subject, unsupported in restrictions:
            for name, reason in unsupported.items():
                if name in provided:
                    raise InputError(f"{subject} {reason}; drop `{name}`.")

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Build a request from keyword options, ignoring those that are None. Raise `InputError` if invalid."""
        declared = get_declared_options()
        provided = validate_options(declared, options)
        method = get_methods()[provided.get("method", "dbscan")]
        for name, value in provided.items():
            if (
                (method_names := declared[name].methods)
                and method.name not in method_names
                and value != declared[name].default
            ):
                raise InputError(
                    f"Only {' or '.join(method_names)} takes `{name}`; add `method={method_names[0]!r}`, or drop it."
                )
        if provided.get("aggregate") and "summary" not in provided:
            raise InputError("`aggregate` adds a column to the summary; add `summary`.")
        if "accuracy" not in provided:
            for name in ("simulations", "seed", "confidence_column"):
                is_customized = provided.get(name, declared[name].default) != declared[name].default
                if is_customized:
                    raise InputError(f"`{name}` is about uncertain places; add `accuracy`, or drop it.")
        elif "into" not in provided:
            provided.setdefault("confidence_column", "confidence")
        provided["measure_columns"] = {
            name: provided[f"{name}_column"] for name in get_all_measures() if f"{name}_column" in provided
        }

        def build_section(options_class: type) -> Any:
            return options_class(
                **{
                    field.name: provided[field.name]
                    for field in fields(options_class)
                    if field.name in provided
                }
            )

        return cls(
            **{section: build_section(options_class) for section, options_class in _SECTION_CLASSES.items()},
            method=build_section(method),
        )

    def get_options(self, *sections: str) -> dict[str, Any]:
        """Return the non-default options of `sections` (by default all), as JSON values that `from_options` accepts."""
        values = {"method": self.method.name} | vars(self.method)
        values |= {f"{measure}_column": name for measure, name in self.output.measure_columns.items()}
        for section in _SECTION_CLASSES:
            values |= vars(getattr(self, section))
        if len(groups := self.rows.group_by) == 1 and "," not in groups[0]:
            values["group_by"] = groups[0]  # as stored metadata and jobs have it
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, option in get_declared_options().items()
            if (not sections or option.section in sections)
            and (value := values.get(name, option.default)) != option.default
        }

    def require_neighborhood(self) -> None:
        """Raise `InputError` if the method needs a neighborhood and the options define none."""
        neighborhood = self.neighborhood
        if neighborhood.eps is None and not neighborhood.intersects and self.method.needs_eps:
            alternative = (
                ""
                if "intersects" in self.method.unsupported_options or self.postprocessing_steps
                else ", or `intersects`"
            )
            if not neighborhood.predicate:
                raise InputError(f"No neighborhood was given; add `eps`, as in `eps='150m'`{alternative}.")
            if neighborhood.features or neighborhood.three_d or neighborhood.minkowski_power != 2:
                raise InputError("`features`, `metric` and `three_d` measure a distance; add `eps`.")

    @property
    def min_points(self) -> int:
        """The `min_points` option, or the method's default."""
        return self.density.min_points or self.method.get_default_min_points(self)

    @property
    def measures(self) -> list[str]:
        """The names of the values that the run computes for each row, besides its label and role."""
        return [*self.method.measures, *(_CONFIDENCE_MEASURE if self.clusters.accuracy else ())]

    @property
    def added_columns(self) -> dict[str, str]:
        """The names of the columns that a labeled frame or file gains: labels, roles and each measure, in order."""
        names = {"labels": "", "roles": "role"} | {name: name for name in self.measures} | self.output.columns
        if len(set(names.values())) < len(names):
            raise InputError("Two outputs name the same column; give each its own.")
        return names

    @property
    def uses_range_queries(self) -> bool:
        """Whether neighbors within one eps decide the labels."""
        return self.method.uses_range_queries and not self.clusters.max_width

    @property
    def in_memory_option(self) -> str | None:
        """The option, if any, that requires the coordinates of all rows to be in memory at once."""
        if not self.method.uses_range_queries:
            return f"`method={self.method.name!r}`"
        return f"`{self.postprocessing_steps[0]}`" if self.postprocessing_steps else None

    @property
    def postprocessing_steps(self) -> list[str]:
        """The provided options that add a step after the method. All require single points."""
        return [name for name in _UNSUPPORTED_BY_STEP if getattr(self.clusters, name)]


_SECTION_CLASSES: dict[str, type] = {
    "rows": RowOptions,
    "neighborhood": NeighborhoodOptions,
    "density": DensityOptions,
    "clusters": ClusterOptions,
    "output": OutputOptions,
    "execution": RunOptions,
}
LABEL_SECTIONS = ("rows", "neighborhood", "density", "clusters")
"""The sections of a request that determine the labels."""


@cache
def get_all_measures() -> dict[str, str]:
    """Return the description of every measure, by name."""
    return {
        name: description
        for method in get_methods().values()
        for name, description in method.measures.items()
    } | _CONFIDENCE_MEASURE


@cache
def get_declared_options() -> dict[str, Option]:
    """Return every option by name, in section order."""
    names = tuple(get_methods())
    options = [
        option
        for section, options_class in _SECTION_CLASSES.items()
        for option in iter_declared_options(options_class, section)
    ]
    options.append(Option("method", "clusters", str, "NAME", f"One of {', '.join(names)}.", "dbscan", names))
    options.append(
        Option(
            "confidence_column", "output", str, "NAME", "With `accuracy`, its column: confidence by default."
        )
    )
    method_options: dict[str, Option] = {}
    for method in get_methods().values():
        columns = [
            Option(f"{name}_column", "output", str, "NAME", f"Also write {description} here.")
            for name, description in method.measures.items()
        ]
        for option in [*iter_declared_options(method, "clusters"), *columns]:
            method_options[option.name] = option._replace(
                methods=(*method_options.get(option.name, option).methods, method.name)
            )
    options += [
        option._replace(help=f"For {' and '.join(option.methods)}: {_lowercase_first(option.help)}")
        for option in method_options.values()
    ]
    return {
        option.name: option
        for option in sorted(options, key=lambda option: [*_SECTION_CLASSES].index(option.section))
    }


def _lowercase_first(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]

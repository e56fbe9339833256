"""Every verb gives the same results and the same refusals on a table, a query, a file and a frame."""

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
from matplotlib.figure import Figure

import dbscan_db
from dbscan_db import InputError

KINDS = ["table", "query", "file", "frame"]
OPTIONS = {"eps": "40m", "min_points": 4}
VARIANTS = {
    "plain": OPTIONS,
    "groups": OPTIONS | {"group_by": "kind"},
    "time": OPTIONS | {"time": "seen", "time_eps": "20d"},
    "time_in_parts": OPTIONS | {"time": "year,month,day", "time_eps": "20d"},
    "weights": {"eps": "40m", "weight": "people", "min_weight": 12},
    "features": {"eps": 0.3, "features": "people,depth", "standardize": True},
    "cosine": {"eps": 0.001, "features": "people,depth", "metric": "cosine"},
    "hdbscan": {"method": "hdbscan", "min_cluster_size": 8},
    "max_width": OPTIONS | {"max_width": "60m"},
}


def generate_rows(seed=0, row_count=150):
    """Return three blobs and noise in lon/lat, with one missing geometry and some missing groups."""
    rng = np.random.default_rng(seed)
    centers = np.array([[8.54, 47.37], [8.55, 47.37], [8.54, 47.38]])[np.arange(row_count) % 3]
    spread = np.where(np.arange(row_count) % 10, 0.0003, 0.004)[:, None]
    points = shapely.points(centers + rng.normal(0, 1, (row_count, 2)) * spread)
    points[7] = None
    seen = pd.Timestamp("2025-01-01") + pd.to_timedelta(rng.integers(0, 90 * 24, row_count), "h")
    columns = {
        "id": np.arange(1, row_count + 1),
        "kind": rng.choice(np.array(["a", "b", None]), row_count),
        "seen": seen,
        "date": seen.date,
        "year": seen.year.astype("int64"),
        "month": seen.month.astype("int64"),
        "day": seen.day.astype("int64"),
        "people": rng.integers(1, 6, row_count),
        "depth": rng.normal(0, 1, row_count),
    }
    return geopandas.GeoDataFrame(columns, geometry=points, crs=4326)


class Rows:
    """The same rows as each kind of source."""

    def __init__(self, frame, name, url, directory):
        self.frame, self.name, self.url, self.directory = frame, name, url, directory
        frame.to_parquet(directory / f"{name}.parquet")
        dbscan_db.load(url, directory / f"{name}.parquet", name)

    def get_arguments(self, kind):
        """Return the source, and the keywords that go with it."""
        return {
            "table": (self.name, {"db": self.url}),
            "query": (f"SELECT * FROM {self.name} ORDER BY id", {"db": self.url}),
            "file": (self.directory / f"{self.name}.parquet", {}),
            "frame": (self.frame, {}),
        }[kind]

    def call(self, verb, kind, *arguments, **options):
        source, keywords = self.get_arguments(kind)
        return verb(source, *arguments, **keywords, **options)

    def label(self, kind, options):
        """Cluster the rows. Return the labeled source of that kind, and the keywords that reopen it."""
        if kind == "frame":
            return dbscan_db.labels(self.frame, **options), {}
        if kind == "file":
            path = self.directory / "labeled.gpkg"
            self.call(dbscan_db.labels, kind, output=path, overwrite=True, **options)
            return path, {}
        dbscan_db.load(self.url, self.directory / f"{self.name}.parquet", "labeled", overwrite=True)
        dbscan_db.cluster("labeled", db=self.url, role_column="role", **options)
        if kind == "table":
            return "labeled", {"db": self.url}
        return "SELECT * FROM labeled ORDER BY id", {"db": self.url, **options}  # a query records no options


@pytest.fixture(scope="module")
def rows(module_url, tmp_path_factory):
    return Rows(generate_rows(), "points", module_url, tmp_path_factory.mktemp("contract"))


@pytest.fixture(scope="module")
def new_rows(rows):
    return Rows(generate_rows(seed=1, row_count=40), "new_points", rows.url, rows.directory)


def get_labels(frame):
    return list(zip(frame["id"], frame["cluster_id"].fillna(0), frame["role"], strict=True))


def assert_same_table(actual, expected):
    """Compare two summaries or tables of hot spots, whatever the types that carry their values."""
    assert len(actual) == len(expected) > 0
    for name, values in expected.items():
        if values.dtype.name == "geometry":
            assert shapely.equals_exact(actual[name].array, values.array, 1e-9).all(), name
        elif pd.api.types.is_numeric_dtype(values):
            np.testing.assert_allclose(actual[name].astype(float), values.astype(float), err_msg=name)
        else:
            assert [None if pd.isna(value) else value for value in actual[name]] == [
                None if pd.isna(value) else value for value in values
            ], name


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", KINDS)
def test_labels_equal_those_that_cluster_writes(rows, db, kind, variant):
    db.execute("DROP TABLE IF EXISTS expected")
    result = dbscan_db.cluster(rows.url, "points", into="expected", **VARIANTS[variant])
    expected = db.execute("SELECT id, coalesce(cluster_id, 0), role FROM expected ORDER BY id").fetchall()
    assert result.clusters > 1
    assert get_labels(rows.call(dbscan_db.labels, kind, **VARIANTS[variant])) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_labels_written_to_a_file_equal_those_in_a_frame(rows, kind, tmp_path):
    rows.call(dbscan_db.labels, kind, output=tmp_path / "out.parquet", **OPTIONS)
    expected = get_labels(dbscan_db.labels(rows.frame, **OPTIONS))
    assert get_labels(geopandas.read_parquet(tmp_path / "out.parquet")) == expected


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_suggest_and_sweep_agree(rows, kind):
    expected = dbscan_db.suggest(rows.frame, min_points=4, group_by="kind")
    assert rows.call(dbscan_db.suggest, kind, min_points=4, group_by="kind").trials == expected.trials
    settings = {"eps": ["20m", "40m"], "min_points": [3, 6]}
    assert (
        rows.call(dbscan_db.sweep, kind, **settings).trials == dbscan_db.sweep(rows.frame, **settings).trials
    )


@pytest.mark.parametrize("kind", KINDS[:-1])
@pytest.mark.parametrize(
    "variant",
    [{}, {"period": "14d", "change": "share", "weight": "people", "min_weight": 8}, {"max_width": "70m"}],
    ids=["months", "weights", "max_width"],
)
def test_hot_spots_agree(rows, kind, variant):
    options = {"eps": "60m", "min_points": 3, "time": "seen", "period": "month", "group_by": "kind"} | variant
    assert_same_table(
        rows.call(dbscan_db.hotspots, kind, **options), dbscan_db.hotspots(rows.frame, **options)
    )


@pytest.mark.parametrize("variant", ["plain", "groups", "time", "weights"])
@pytest.mark.parametrize("kind", KINDS[:-1])
def test_summary_and_quality_agree(rows, kind, variant):
    options = VARIANTS[variant] | {"key": "id"}
    labeled = dbscan_db.labels(rows.frame, **options)
    source, keywords = rows.label(kind, options)
    assert_same_table(dbscan_db.summary(source, **keywords), dbscan_db.summary(labeled))
    assert dbscan_db.quality(source, **keywords).as_dict() == pytest.approx(
        dbscan_db.quality(labeled).as_dict()
    )


@pytest.mark.parametrize("variant", ["plain", "groups", "time", "features", "hdbscan"])
@pytest.mark.parametrize("kind", KINDS)
def test_predictions_agree(rows, new_rows, db, kind, variant):
    options = VARIANTS[variant]
    rows.label("table", options)
    dbscan_db.predict(rows.url, "labeled", "new_points", new_into="predicted", overwrite=True)
    expected = db.execute("SELECT id, coalesce(cluster_id, 0), role FROM predicted ORDER BY id").fetchall()
    assert any(cluster_id for _, cluster_id, _ in expected)
    source, keywords = rows.label(kind, options)
    for new_kind in ("query", "file", "frame"):
        new_source, new_keywords = new_rows.get_arguments(new_kind)
        assert get_labels(dbscan_db.predict(source, new_source, **keywords | new_keywords)) == expected, (
            new_kind
        )


@pytest.mark.parametrize("kind", KINDS)
def test_report_and_plot_show_the_same_clusters(rows, kind, tmp_path):
    expected = dbscan_db.labels(rows.frame, **VARIANTS["groups"])
    roles = expected["role"].value_counts()
    source, keywords = rows.label(kind, VARIANTS["groups"])
    report = dbscan_db.report(source, tmp_path / "map.html", **keywords)
    assert (report.clusters, report.core, report.border, report.noise) == (
        expected["cluster_id"].nunique(),
        *roles[["core", "border", "noise"]],
    )
    axes = dbscan_db.plot(source, ax=Figure().subplots(), **keywords)
    assert sum(len(line.get_xdata()) for line in axes.lines) == len(expected) - roles["skipped"]


@pytest.mark.parametrize("kind", KINDS)
def test_export_keeps_rows_and_geometries(rows, kind, tmp_path):
    assert rows.call(dbscan_db.export, kind, tmp_path / "out.gpkg").rows == len(rows.frame)
    exported = geopandas.read_file(tmp_path / "out.gpkg")
    assert exported["people"].tolist() == rows.frame["people"].tolist()
    assert exported.geometry.to_wkb().tolist() == rows.frame.geometry.to_wkb().tolist()


@pytest.mark.parametrize("kind", KINDS[1:])
def test_cluster_names_labels_for_a_source_that_is_no_table(rows, kind):
    with pytest.raises(InputError, match="labels"):
        rows.call(dbscan_db.cluster, kind, **OPTIONS)


def test_database_may_come_first_or_by_keyword(rows):
    calls = [
        dbscan_db.cluster(rows.url, "points", dry_run=True, **OPTIONS),
        dbscan_db.cluster("points", db=rows.url, dry_run=True, **OPTIONS),
        dbscan_db.cluster(db=rows.url, table="points", dry_run=True, **OPTIONS),
    ]
    assert {result.clusters for result in calls} == {
        dbscan_db.labels(rows.url, "points", **OPTIONS).cluster_id.max()
    }
    with pytest.raises(InputError, match="twice"):
        dbscan_db.cluster(rows.url, "points", db=rows.url, **OPTIONS)


REFUSALS = {
    "eps_without_unit": ({"eps": 40}, "ambiguous"),
    "unknown_column": ({"eps": "40m", "group_by": "knd"}, "no column knd"),
    "text_as_time": (
        {"eps": "40m", "time": "kind", "time_eps": "1d"},
        r"(?=.*\bkind\b).*impossible date or time",
    ),
    "hours_on_dates": ({"eps": "40m", "time": "date", "time_eps": "6h"}, "date holds whole days"),
    "minutes_on_dates": ({"eps": "40m", "time": "date", "time_eps": "3m"}, "date holds whole days"),
    "text_as_weight": ({"eps": "40m", "weight": "kind", "min_weight": 3}, "kind .*num"),
    "negative_weight": ({"eps": "40m", "weight": "depth", "min_weight": 3}, "negative weight"),
    "area_of_points": ({"eps": "40m", "min_area": "1ha"}, "no area"),
    "duplicate_key": ({"eps": "40m", "key": "people"}, "unique"),
}


@pytest.mark.parametrize("case", REFUSALS)
@pytest.mark.parametrize("kind", KINDS)
def test_bad_input_is_refused_alike(rows, kind, case):
    options, message = REFUSALS[case]
    for verb in (dbscan_db.labels, dbscan_db.sweep, *([dbscan_db.cluster] if kind == "table" else [])):
        with pytest.raises(InputError, match=message):
            rows.call(verb, kind, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("verb", [dbscan_db.quality, dbscan_db.summary, dbscan_db.plot])
def test_source_without_labels_is_refused(rows, verb, kind):
    with pytest.raises(InputError, match="cluster_id"):
        rows.call(verb, kind)

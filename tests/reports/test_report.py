import json
import re
from collections import Counter
from datetime import date
from unittest.mock import patch

import geopandas
import numpy as np
import psycopg
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import METRIC_SRID, fill_table, make_square
from reports.pictures import find_image_colors
from scipy.spatial import KDTree

import dbscan_db
from dbscan_db import InputError
from dbscan_db.clustering import load_clustering
from dbscan_db.engine.methods import get_methods
from dbscan_db.reports import contents, picture, scene
from dbscan_db.reports.plane import Coordinates, Paths
from dbscan_db.reports.scene import NOISE_COLOR, PALETTE, assign_colors

LINE = [0, 10, 20, 30, 200, 210, 220, 500, None]  # at eps 10 and 3 points: 3 core, 4 border, 1 noise


def read_page_text(report):
    with open(report.file, encoding="utf-8") as file:
        return re.sub(r"<(script|style).*?</\1>", "", file.read(), flags=re.DOTALL)


def get_counts(report):
    return report.clusters, report.core, report.border, report.noise


@pytest.mark.parametrize("output", [{}, {"into": "labels"}, {"column": "c", "role_column": "r"}])
def test_any_output_gives_the_same_report(conn, draw, output):
    fill_table(conn, LINE)
    dbscan_db.cluster(conn, "t", eps=10, min_points=3, **output)
    output = {name: value for name, value in output.items() if name != "role_column"}
    report = draw(**output)
    assert get_counts(report) == (2, 3, 4, 1)
    assert report.quality["inter_cluster"] == 195
    assert all(part in read_page_text(report) for part in ('id="k-distance"', "195 m", "<th>eps</th>"))
    assert find_image_colors(draw("png", **output).file) == {*PALETTE[:2], NOISE_COLOR}


CASES = {
    "shapes": (
        [make_square(0, 0), make_square(1, 0), "POLYGON((5 0,7 2,7 0,5 2,5 0))", "MULTIPOINT(7 0,9 9)"],
        METRIC_SRID,
        {"intersects": True},
    ),
    "curves": (["CIRCULARSTRING(0 0,1 1,2 0)", "LINESTRING(2 0,3 3)", "POINT(9 0)"], 0, {"eps": 1}),
    "one spot": ([(8, 47)] * 3, 4326, {"eps": "1m"}),
    "one row": ([(8, 47)], 4326, {"eps": "1m", "min_points": 1}),
    "all noise": ([0, 5, 10], 0, {"eps": 1}),
    "pole": ([(lon, -89.999) for lon in range(-180, 180, 30)], 4326, {"eps": "100m"}),
    "web mercator": ([(20037500, 0), (-20037500, 0)], 3857, {"eps": "50m"}),
    "off the projection": ([(1e12, 0), (1e12 + 1, 0)], METRIC_SRID, {"eps": 2}),
    "features": ([0] * 3, 0, {"features": "n", "eps": 1}),
    "predicate": ([0, 5, 9], METRIC_SRID, {"predicate": "abs(a.n - b.n) < 2"}),
    "all at once": (
        [0, 1, 2],
        METRIC_SRID,
        {
            "eps": 2,
            "group_by": "g",
            "time": "day",
            "time_eps": "1d",
            "weight": "n",
            "min_weight": 1,
            "key": "g,n",
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_clustering_is_drawn(conn, draw, case):
    shapes, srid, options = CASES[case]
    rows = range(len(shapes))
    days = [date(2024, 5, 1 + k) for k in rows]
    fill_table(conn, shapes, srid, n=("int", rows), g=("text", ["north"] * len(rows)), day=("date", days))
    result = dbscan_db.cluster(conn, "t", into="labels", **{"min_points": 2} | options)
    page, picture = draw(into="labels"), draw("png", into="labels")
    assert get_counts(page) == get_counts(picture) == get_counts(result)
    assert find_image_colors(picture.file) - {NOISE_COLOR} == set(PALETTE[: result.clusters])


@pytest.mark.parametrize(
    ("options", "has_plot"),
    [
        ({"method": "optics", "into": "labels"}, True),
        ({"method": "optics", "ordering_column": "o", "reachability_column": "r"}, True),
        ({"method": "optics"}, False),
        ({"method": "hdbscan"}, False),
    ],
)
def test_optics_gets_a_reachability_plot(conn, draw, options, has_plot):
    rng = np.random.default_rng(0)
    fill_table(conn, [tuple(rng.normal(50 * (k % 2), 1, 2)) for k in range(80)])
    result = dbscan_db.cluster(
        conn, "t", min_points=15, **({"eps": 9} if "optics" in options.values() else {}), **options
    )
    report = draw(into=options.get("into"))
    assert report.clusters == draw("png", into=options.get("into")).clusters == result.clusters > 1
    assert ('id="reachability"' in read_page_text(report)) == has_plot
    assert bool(report.notes) == (options == {"method": "optics"})


METHODS = {
    "dbscan": {"eps": 15, "min_points": 3, "max_width": 25},
    "hdbscan": {"min_cluster_size": 3},
    "optics": {"eps": 50, "min_points": 3},
    "predecon": {"features": "a,b", "eps": 12, "min_points": 3, "variance": 1, "preference": 10},
    "stays": {"eps": 40, "time": "day", "min_duration": "1d", "group_by": "b,g"},
}


@pytest.mark.parametrize("output", [{}, {"into": "labels"}])
@pytest.mark.parametrize("method", get_methods())
def test_every_method_is_drawn_with_its_options(conn, draw, method, output):
    days, same = [date(2024, 5, 1 + k) for k in range(8)], ("int", [0] * 8)
    fill_table(conn, LINE[:-1], a=("int", LINE[:-1]), b=same, g=same, day=("date", days))
    result = dbscan_db.cluster(conn, "t", method=method, **METHODS[method], **output)
    report = draw(**output)
    assert get_counts(report) == get_counts(result)
    for name in METHODS[method]:
        assert f"<th>{name.replace('_', ' ')}</th>" in read_page_text(report)
    assert ("<th>min points</th>" in read_page_text(report)) == (method != "stays")


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("curves", "predicate")])
def test_frame_and_file_give_the_report_of_the_table(conn, draw, tmp_path, case):
    shapes, srid, options = CASES[case]
    rows, options = range(len(shapes)), {"min_points": 2} | options
    days = [date(2024, 5, 1 + k) for k in rows]
    fill_table(conn, shapes, srid, n=("int", rows), g=("text", ["north"] * len(rows)), day=("date", days))
    labeled = dbscan_db.labels("t", db=conn, **options)
    dbscan_db.labels("t", db=conn, output=tmp_path / "t.gpkg", **options)
    dbscan_db.cluster(conn, "t", into="labels", **options)
    expected = draw(into="labels")
    for source in (labeled, tmp_path / "t.gpkg"):
        report = dbscan_db.report(source, tmp_path / "other.html", overwrite=True)
        assert (get_counts(report), report.notes) == (get_counts(expected), expected.notes)
        assert report.quality == pytest.approx(expected.quality)


def test_page_of_a_file_omits_its_directory(tmp_path):
    points = geopandas.GeoSeries(shapely.points([(0, 0), (1, 0)]), crs=METRIC_SRID)
    dbscan_db.labels(points, output=tmp_path / "wells.gpkg", eps=2, min_points=2)
    text = read_page_text(dbscan_db.report(tmp_path / "wells.gpkg", tmp_path / "map.html"))
    assert ("<h1>Clusters in wells.gpkg</h1>" in text, tmp_path.name in text) == (True, False)


def test_page_omits_filter_sql_and_database_name(conn, draw):
    fill_table(conn, LINE)
    where = "id::text <> 'secret' AND id > 1"
    dbscan_db.cluster(conn, "t", eps=10, min_points=3, where=where)
    assert "--where" in read_page_text(draw())
    report = draw(where=where)
    assert get_counts(report) == (2, 2, 4, 1)
    assert "secret" not in read_page_text(report)
    assert conn.info.dbname not in read_page_text(report)


def test_counts_match_run_without_stored_roles(conn, draw):
    fill_table(conn, LINE)
    dbscan_db.cluster(conn, "t", eps=10, min_points=3, where="id > 1")
    assert get_counts(draw()) == (2, 2, 4, 1)
    assert "85.7%" in read_page_text(draw())
    conn.execute("INSERT INTO t SELECT id + 10, geom FROM t WHERE id > 6")
    report = draw(where="id > 1")
    assert (report.rows, report.noise) == (7, 1)
    assert "Newer than the run, and not in the figures: 2 rows" in report.notes[-1]
    conn.execute("DELETE FROM t WHERE id = 17")
    assert dbscan_db.cluster(conn, "t", eps=10, min_points=3, where="id > 1").written == 0
    assert (draw().noise, "Newer" in read_page_text(draw(where="id > 1"))) == (2, False)


def test_metadata_without_counts_shows_no_clustered_share(conn, draw):
    fill_table(conn, LINE)
    dbscan_db.cluster(conn, "t", eps=10, min_points=3, where="id > 1")
    (comment,) = conn.execute("SELECT col_description('t'::regclass, 3)").fetchone()
    conn.execute(f"COMMENT ON COLUMN t.cluster_id IS '{re.sub(r', .counts.: {.*?}', '', comment)}'")
    text = re.sub(r"<.*?>", "", read_page_text(draw()))
    assert ("4 border" in text, "in a cluster" in text, "0 noise" in text) == (True, False, False)


def test_new_counts_do_not_wait_for_a_vacuum(conn, url):
    fill_table(conn, LINE)
    dbscan_db.cluster(conn, "t", eps=10, min_points=3)
    conn.execute("INSERT INTO t SELECT 99, geom FROM t WHERE id = 1")
    with psycopg.connect(url) as vacuum:
        vacuum.execute("LOCK t IN SHARE UPDATE EXCLUSIVE MODE")
        assert dbscan_db.cluster(conn, "t", eps=10, min_points=3, timeout="30s").written == 1


def test_rows_inserted_after_run_are_not_noise(conn, draw):
    fill_table(conn, LINE)
    dbscan_db.cluster(conn, "t", eps=10, min_points=3, into="labels")
    conn.execute("INSERT INTO t SELECT 99, geom FROM t WHERE id = 1")
    conn.execute("UPDATE t SET geom = (SELECT geom FROM t WHERE id = 1) WHERE geom IS NULL")
    report = draw(into="labels")
    assert (report.rows, report.noise) == (8, 1)
    assert "after the run: 2 rows" in report.notes[0]


def test_a_cluster_across_the_edge_of_a_world_map_is_named_there(conn):
    fill_table(
        conn, [(179.999, 0), (179.998, 0), (-179.999, 0), *((lon, 9) for lon in range(-170, 180, 20))], 4326
    )
    dbscan_db.cluster(conn, "t", eps="1km", min_points=2)
    with load_clustering("t", conn, {}, purpose="A report") as clustering:
        drawn = contents.build_cluster_document(clustering, None, "", {}, for_page=False)[0].scene
    lon, lat = drawn.plane.unproject(*drawn.paths.anchors[drawn.layers[0].anchors[0]])
    assert (abs(lon), lat) == pytest.approx((180, 0), abs=0.003)


def test_large_tables_are_sampled_with_note_or_rejected(conn, draw, monkeypatch):
    fill_table(conn, [make_square(2 * k, 0) for k in range(30)])
    dbscan_db.cluster(conn, "t", eps=1, min_points=2)
    monkeypatch.setattr(scene, "MAX_DRAWN_ROWS", 20)
    monkeypatch.setattr(scene, "MAX_VERTICES", 50)
    report = draw()
    assert report.rows == 30
    assert ["random 20" in report.notes[0], "dots" in report.notes[1]] == [True, True]
    monkeypatch.setattr(contents, "MAX_ROWS", 29)
    with pytest.raises(InputError, match="`summary`"):
        draw()


def test_command_replaces_file_only_with_overwrite(conn, cli, tmp_path):
    fill_table(conn, LINE)
    dbscan_db.cluster(conn, "t", eps=10, min_points=3)
    (file := tmp_path / "map.html").write_text("mine")
    failed_process = cli("report", "t", "-o", file)
    assert (failed_process.returncode, "--overwrite" in failed_process.stderr, file.read_text()) == (
        2,
        True,
        "mine",
    )
    report = cli("report", "t", "-o", file, "--overwrite", "--json", "--title", "Our wells")
    assert json.loads(report.stdout)["clusters"] == 2
    assert "<h1>Our wells</h1>" in file.read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("map.pdf", {}, r"\.html or \.png"),
        ("nowhere/map.png", {}, "cannot be written"),
        ("map.html", {"column": "other"}, "no label column"),
        ("map.html", {"tiles": "https://tiles.test; script-src */{z}/{x}/{y}"}, "`tiles`"),
        ("map.html", {"into": "empty"}, "no row"),
    ],
)
def test_bad_input_leaves_no_file(conn, tmp_path, name, options, cause):
    fill_table(conn, LINE)
    dbscan_db.cluster(conn, "t", eps=10)
    dbscan_db.cluster(conn, "t", eps=10, into="empty", where="false")
    with pytest.raises(InputError, match=cause):
        dbscan_db.report(conn, "t", tmp_path / name, **options)
    assert list(tmp_path.iterdir()) == []


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(11, 300))
def test_a_cluster_differs_in_color_from_the_nearest(seed, count):
    rng = np.random.default_rng(seed)
    cluster = np.repeat(np.arange(count), 3)
    xy = rng.uniform(0, 100, (count, 2))[cluster] + rng.normal(0, 0.5, (len(cluster), 2))
    color_indices = assign_colors(xy, cluster, count)
    for k in range(count):
        distances, rows = KDTree(xy[cluster != k]).query(xy[cluster == k])
        assert color_indices[cluster[cluster != k][rows[distances.argmin()]]] != color_indices[k]


@pytest.mark.parametrize("srid", [4326, 3857, METRIC_SRID])
def test_initial_view_excludes_rows_at_origin(conn, srid):
    x, y, step = (8, 47, 1e-4) if srid == 4326 else (500_000, 5_200_000, 10)
    fill_table(conn, [(0, 0)] * 30 + [(x + k * step, y) for k in range(10)], srid)
    dbscan_db.cluster(conn, "t", eps="20m", min_points=2)
    with load_clustering("t", conn, {}, purpose="A report") as clustering:
        drawn = contents.build_cluster_document(clustering, None, "", {}, for_page=False)[0].scene
    inside = ((drawn.paths.xy > drawn.view[:2]) & (drawn.paths.xy < drawn.view[2:])).all(axis=1)
    assert sorted(drawn.drawn[inside]) == list(range(30, 40))
    assert "30 rows at 0, 0" in drawn.notes[0]


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_sample_keeps_every_cluster_and_anchors_it_on_member_row(seed):
    rng = np.random.default_rng(seed)
    cluster = rng.geometric(0.1, 200) - 1
    labeling = scene.Labeling(cluster, np.where(cluster, 1, 3).astype(np.int8))
    with patch.object(scene, "MAX_DRAWN_ROWS", 20), patch.object(scene, "MAX_OUTLINED_CLUSTERS", 12):
        built_scene = scene.build_scene(
            Paths.from_points(rng.uniform(1, 9, (200, 2))), [labeling], Coordinates(), outlined=True
        )
    (layer,) = built_scene.layers
    assert dict(zip(layer.ids, layer.sizes, strict=True)) == Counter(cluster[cluster > 0])
    assert cluster[built_scene.drawn[layer.anchors]].tolist() == layer.ids.tolist()
    assert np.append(layer.ids, 0)[layer.cluster].tolist() == cluster[built_scene.drawn].tolist()


def test_report_over_memory_limit_fails_before_reading(conn, draw, monkeypatch):
    fill_table(conn, LINE)
    dbscan_db.cluster(conn, "t", eps=10)
    monkeypatch.setattr("dbscan_db.clustering.table.TableClustering.read_with", None)
    with pytest.raises(InputError, match=r"needs about 369MB .* `memory`"):
        draw(memory="300MB")


@pytest.mark.parametrize("named_id", [1, 2, 3])
def test_image_labels_named_cluster(conn, tmp_path, monkeypatch, named_id):
    fill_table(conn, [0, 1, 2, 3, 50, 51, 52, 100, 101])
    dbscan_db.cluster(conn, "t", eps=1, min_points=2)
    written, draw_names = [], picture.draw_cluster_names

    def record_names(axes, *others):
        draw_names(axes, *others)
        written.extend(text.get_text() for text in axes.texts)

    monkeypatch.setattr(picture, "draw_cluster_names", record_names)
    dbscan_db.report(conn, "t", tmp_path / "map.png", names={named_id: "Harbor"})
    assert written == ["Harbor" if k == named_id else f"#{k}" for k in (1, 2, 3)]


OUTPUTS = [{}, {"role_column": "role"}, {"into": "labels"}]


def build_document(conn, output):
    with load_clustering("t", conn, {"into": output.get("into")}, purpose="A report") as clustering:
        return contents.build_cluster_document(clustering, None, "", {}, for_page=True)[0]


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize(("row_id", "new_group"), [(1, "van"), (60, "car"), (120, None)])
def test_a_cluster_keeps_the_group_of_the_run(conn, draw, output, row_id, new_group):
    fill_table(conn, [*range(120), *range(500, 510)], vehicle=("text", ["bike"] * 120 + ["car"] * 10))
    dbscan_db.cluster(conn, "t", eps=5, min_points=3, group_by="vehicle", **output)
    assert draw(into=output.get("into")).notes == []
    conn.execute("UPDATE t SET vehicle = %s WHERE id = %s", [new_group, row_id])
    document = build_document(conn, output)
    (cluster_groups,) = (column for column in document.details if column.heading == "vehicle")
    assert [cluster_groups.names[int(index)] for index in cluster_groups.values] == ["bike", "car"]
    (row_groups,) = document.groups
    assert Counter(row_groups.names[index] for index in row_groups.values) == {"bike": 120, "car": 10}
    assert sorted(row_groups.names) == ["bike", "car"]
    assert "changed since the run: 1 row moved to another group" in read_page_text(
        draw(into=output.get("into"))
    )


def test_a_cluster_whose_rows_are_split_evenly_shows_no_group(conn):
    fill_table(conn, [0, 1], vehicle=("text", ["bike", "bike"]))
    dbscan_db.cluster(conn, "t", eps=5, min_points=2, group_by="vehicle", into="labels")
    conn.execute("UPDATE t SET vehicle = 'car' WHERE id = 2")
    document = build_document(conn, {"into": "labels"})
    (cluster_groups,) = (column for column in document.details if column.heading == "vehicle")
    assert np.isnan(cluster_groups.values).all() and "1 row moved to another group" in document.notes[0]


@pytest.mark.parametrize("key", ["id", "name"])
@pytest.mark.parametrize("output", OUTPUTS)
def test_deleted_rows_are_noted(conn, draw, output, key):
    fill_table(conn, LINE, name=("text UNIQUE NOT NULL", list("abcdefghi")))
    dbscan_db.cluster(conn, "t", eps=10, min_points=3, key=key, **output)
    conn.execute("DELETE FROM t WHERE id IN (1, 8)")  # a border row and a noise row
    assert "changed since the run: 2 rows deleted" in read_page_text(draw(into=output.get("into")))
    dbscan_db.cluster(conn, "t", eps=10, min_points=3, key=key, **output)
    assert "changed since the run" not in read_page_text(draw(into=output.get("into")))


def test_roles_that_differ_from_the_runs_are_noted(conn, draw):
    fill_table(conn, LINE)
    dbscan_db.cluster(conn, "t", eps=10, min_points=3)
    conn.execute("UPDATE t SET geom = ST_Translate(geom, 0, 900) WHERE id = 1")
    assert "changed since the run: 2 core rows instead of 3" in read_page_text(draw())


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0, 1, 2, 2**62])), min_size=1, max_size=20))
def test_restore_groups_matches_a_count_of_each_cluster(rows):
    groups, cluster_ids = np.array(rows).T
    expected_groups, expected_count = groups.copy(), 0
    for cluster_id in set(cluster_ids) - {0}:
        is_member = cluster_ids == cluster_id
        ((group, row_count),) = Counter(groups[is_member]).most_common(1)
        expected_count += is_member.sum() - row_count
        if 2 * row_count > is_member.sum():
            expected_groups[is_member] = group
    restored, regrouped_count = contents.restore_groups(groups, cluster_ids)
    assert (restored.tolist(), regrouped_count) == (expected_groups.tolist(), expected_count)

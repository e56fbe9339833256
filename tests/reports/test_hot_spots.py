"""Reports and plots of the output of `hotspots`."""

import sqlite3
from contextlib import closing
from datetime import date
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure
from oracle import fill_table
from reports.pictures import find_image_colors, find_map_colors

import dbscan_db
from dbscan_db import InputError
from dbscan_db.clustering import load_clustering
from dbscan_db.clustering.names import read_cluster_names
from dbscan_db.clustering.result_tables import load_result_table
from dbscan_db.formats.styles import STATUS_COLORS
from dbscan_db.reports.hot_spots import build_hotspot_document
from dbscan_db.reports.periods import find_period
from dbscan_db.reports.source_rows import read_source_points

SIZES = {1: (10, 60, 20, 20, 0), 2: (60, 10, 20, 0, 20)}  # by month: growing, shrinking, stable, gone and new
FEBRUARY_COLORS = {STATUS_COLORS[status] for status in ("growing", "shrinking", "stable", "gone", "new")}


def create_hot_spots(conn, srid=4326, **options):
    rows = [
        (
            (8 + spot / 10 + k % 5 / 1e3, 47 + k // 5 / 1e3),
            date(2024, month, 1 + k * 28 // size),
            "ab"[spot % 2],
        )
        for month, sizes in SIZES.items()
        for spot, size in enumerate(sizes)
        for k in range(size)
    ]
    coordinates, days, kinds = zip(*rows, strict=True)
    fill_table(conn, coordinates, srid, day=("date", days), status=("text", kinds))
    return dbscan_db.hotspots(conn, "t", into="spots", **{"eps": "300m"} | options)


def test_image_colors_last_period_by_status(conn, draw):
    create_hot_spots(conn, time="day", period="month")
    report = draw("png", "spots")
    assert (report.table, report.labels, report.rows, report.clusters) == ("public.t", "public.spots", 5, 5)
    assert find_image_colors(report.file, STATUS_COLORS.values()) == FEBRUARY_COLORS


def test_single_period_without_crs_is_drawn_and_hides_filter(conn, draw):
    run = create_hot_spots(
        conn, 0, eps=0.003, simulations=19, baseline="uniform", where="id::text <> 'secret'"
    )
    report = draw("html", "spots")
    assert (report.clusters, run.null_hypothesis in report.notes[0]) == (5, True)
    with open(report.file, encoding="utf-8") as file:
        assert "secret" not in file.read()


def test_empty_table_and_clustering_options_are_rejected(conn, draw):
    create_hot_spots(conn, min_points=1000)
    with pytest.raises(InputError, match="no hot spot"):
        draw("html", "spots")
    with pytest.raises(InputError, match="leave out `where`"):
        draw("html", "spots", where="true")


def describe_document(source, db=None):
    document, _ = build_hotspot_document(load_result_table(source, db, {}), None, "", {}, for_page=True)
    details = {
        column.heading: [column.names[k] if column.names else f"{k:.4g}" for k in column.values]
        for column in document.details
    }
    return document.steps, document.sliders, details, document.scene.layers[0].ids.tolist()


@pytest.mark.parametrize("suffix", [None, ".gpkg", ".parquet", ".geojson", ".fgb", ".shp"])
@pytest.mark.parametrize(
    "options", [{}, {"time": "day", "period": "month", "group_by": "status", "simulations": 19}]
)
def test_frame_and_files_give_the_document_of_the_table(conn, tmp_path, suffix, options):
    create_hot_spots(conn, **options)
    output = suffix and tmp_path / f"spots{suffix}"
    result = dbscan_db.hotspots("t", db=conn, output=output, eps="300m", **options)
    assert describe_document(output or result) == describe_document("spots", conn)


def test_plot_colors_last_period_by_status(conn, tmp_path):
    create_hot_spots(conn, time="day", period="month")
    axes = dbscan_db.plot("spots", db=conn, ax=Figure().subplots(), names=False)
    axes.figure.savefig(tmp_path / "plot.png")
    assert find_image_colors(tmp_path / "plot.png", STATUS_COLORS.values()) == FEBRUARY_COLORS
    assert axes.dataLim.contains(8.2, 47)


def test_frame_without_rows_or_a_column_is_rejected(conn, tmp_path):
    create_hot_spots(conn)
    spots = dbscan_db.hotspots("t", db=conn, eps="300m")
    assert not dbscan_db.plot(spots[:0], ax=Figure().subplots()).has_data()
    for source, message in ((spots[:0], "no hot spot"), (spots.drop(columns="size"), "lost its column size")):
        with pytest.raises(InputError, match=message):
            dbscan_db.report(source, tmp_path / "map.html")


@pytest.mark.parametrize(
    ("period", "length", "expected"),
    [("2024", "year", 1), ("2024-Q2", "quarter", 4), ("2024-4", "month", 4), (date(2024, 1, 28), "28d", 1)],
)
def test_period_is_found_by_any_date_in_it(period, length, expected):
    assert find_period(period, [date(2024, 1, 1), date(2024, 4, 1)], length) == date(2024, expected, 1)


def test_image_shows_one_period_with_its_rows_and_features_new_and_significant_spots(conn, draw):
    create_hot_spots(conn, time="day", period="month", simulations=19)
    table = load_result_table("spots", conn, {})
    for month, sizes in SIZES.items():
        document, _ = build_hotspot_document(
            table,
            None,
            "",
            {},
            for_page=False,
            period=f"2024-{month}-15",
            read_points=lambda day: read_source_points(table, day, conn, {}),
        )
        assert len(document.background) == sum(sizes)
        expected = conn.execute(
            """SELECT array_agg(hotspot_id ORDER BY hotspot_id) FROM spots
            WHERE extract(month FROM period) = %s AND (status = 'new' OR p_value <= 0.05)""",
            [month],
        ).fetchone()[0]
        assert sorted(document.scene.layers[0].ids[list(document.featured)]) == expected
    assert draw("png", "spots", period="2024-01").clusters == 4
    for period, message in (
        ("2024-03", "such as 2024-02-01"),
        ("March", "cannot be 'March'"),
        ("2024-13", "cannot be"),
    ):
        with pytest.raises(InputError, match=message):
            draw("png", "spots", period=period)


def test_image_omits_rows_that_cannot_be_read(conn, draw):
    create_hot_spots(conn, where="status = 'a'")
    assert "the `where` that hotspots had" in draw("png", "spots").notes[0]
    assert draw("png", "spots", where="status = 'a'").notes == []
    conn.execute("DROP TABLE t")
    assert "are not drawn" in draw("png", "spots", where="status = 'a'").notes[0]


def test_source_rows_of_a_file_follow_the_time_zone(tmp_path):
    lines = [f"8,47,2024-01-31T{hour}:30:00Z" for hour in (10,) * 4 + (23,) * 5]
    (tmp_path / "rows.csv").write_text("\n".join(["lon,lat,seen", *lines]))
    options = {"eps": "1m", "time": "seen", "period": "month", "timezone": "Europe/Zurich"}
    dbscan_db.hotspots(tmp_path / "rows.csv", output=tmp_path / "spots.gpkg", **options)
    table = load_result_table(tmp_path / "spots.gpkg", None, {})
    assert read_source_points(table, date(2024, 2, 1), None, {}).tolist() == [[8, 47]] * 5


def test_table_without_the_statistics_columns_is_drawn(conn, draw):
    create_hot_spots(conn, time="day", period="month")
    for name in ("observed", "previous_observed", "change_p", "expected", "relative_risk", "merged_into"):
        conn.execute(f"ALTER TABLE spots DROP {name}")
    assert [draw(extension, "spots").clusters for extension in ("html", "png")] == [5, 5]


def read_label_fields(path):
    with closing(sqlite3.connect(path)) as database:
        styles = database.execute("SELECT f_table_name, styleQML FROM layer_styles").fetchall()
    return {
        layer: (element.get("fieldName"), element.get("isExpression"))
        for layer, qml in styles
        for element in ElementTree.fromstring(qml).iter("text-style")
    }


def test_name_column_is_read_from_a_summary_and_labels_the_qgis_style(conn, draw, tmp_path):
    create_hot_spots(conn)
    column, path = "<a> & {b}'", tmp_path / "named.gpkg"
    dbscan_db.cluster(conn, "t", eps="300m")
    with pytest.raises(InputError, match="has no summary"):
        draw(name_column=column)
    dbscan_db.cluster(conn, "t", eps="300m", summary="areas")
    for table in ("areas", "spots"):
        conn.execute(f'ALTER TABLE {table} ADD "{column}" text')
    conn.execute(f"""UPDATE areas SET "{column}" = 'Zürich' WHERE cluster_id = 2""")
    dbscan_db.export("t", path, db=conn, summary="areas", name_column=column)
    assert read_label_fields(path) == {"outlines": (column, "0")}
    for source, db in (("t", conn), (path, None)):
        with load_clustering(source, db, {}, purpose="A test") as clustering:
            assert read_cluster_names(clustering, column) == {2: "Zürich"}
    dbscan_db.export("spots", tmp_path / "spots.gpkg", db=conn, geom="outline", name_column=column)
    assert read_label_fields(tmp_path / "spots.gpkg") == {"spots": (column, "0")}
    for table in ("t", "spots"):
        with pytest.raises(InputError, match="no column missing"):
            draw(table=table, name_column="missing")


@pytest.mark.system
def test_the_slider_shows_each_periods_rows_of_the_table(conn, draw, tab):
    create_hot_spots(conn, time="day", period="month", group_by="status")
    tab.open(draw("html", "spots").file)
    assert tab.get_text(".slider") == "period 2024-02"
    for step, group in ((1, ""), (0, ""), (1, "b")):
        tab.set_control("step0", step)
        tab.set_control("group0", group)
        expected = conn.execute(
            """SELECT hotspot_id::text, group_status, status, size::text FROM spots
            WHERE extract(month FROM period) = %s AND %s IN ('', group_status) ORDER BY spots.size DESC, 1""",
            [step + 1, group],
        ).fetchall()
        assert [
            tuple(tab.get_texts(f"#list tbody tr:nth-child({k + 1}) > *")[:4]) for k in range(len(expected))
        ] == expected
        assert len(tab.get_texts("#list a")) == len(expected)
        assert find_map_colors(tab, STATUS_COLORS.values()) == {
            STATUS_COLORS[status] for _, _, status, _ in expected
        }
        sizes = [int(size) for *_, size in expected]
        assert tab.get_texts(".figures dd") == [str(sum(map(bool, sizes))), str(sum(sizes))]
    tab.click("#list a")
    assert "Status shrinking Rows 10 Before 60" in tab.get_text("#history")
    tab.set_control("step0", 0)
    assert tab.get_texts("#list [aria-current] > *")[:4] == [expected[0][0], "b", "new", "60"]

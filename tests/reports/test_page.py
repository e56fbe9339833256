"""The report's page, in real browsers."""

import io
import re
import shlex
import threading
from contextlib import contextmanager
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imsave
from oracle import fill_table, make_square
from reports.pictures import find_image_colors, find_map_colors, read_pixels
from scipy.spatial import KDTree

import dbscan_db
from dbscan_db.reports.scene import BORDER_COLOR, NOISE_COLOR, PALETTE

pytestmark = pytest.mark.system

MARKUP = "</script><img src=x onerror=alert(1)>$\\frac{$ {{7*7}}"
KINDS = [f"aggravated assault with a weapon in a {location}" for location in ("street", "school", "station")]
POPUP = ".leaflet-popup-content"


def to_screen_position(tab, lon, lat):
    tab.evaluate("report.map.closePopup() && 0")
    tab.wait_until_idle()
    box, at = tab.get_box("#map"), tab.evaluate(f"report.map.latLngToContainerPoint([{lat}, {lon}])")
    return round(box["x"] + at["x"]), round(box["y"] + at["y"])


def click_map(tab, lon, lat):
    tab.click_at(*to_screen_position(tab, lon, lat))
    return get_popup_text(tab)


def get_popup_text(tab):
    tab.wait_until(f"Boolean(document.querySelector('{POPUP}'))")
    return tab.get_text(POPUP)


def get_screen_color(tab, lon, lat):
    x, y = to_screen_position(tab, lon, lat)
    return f"#{read_pixels(io.BytesIO(tab.screenshot()))[y, x]:06x}"


def list_cluster_ids(tab):
    """Return the ids on all pages of the list."""
    ids = tab.get_texts("#list a")
    while tab.evaluate("document.querySelector('[name=later]').ariaDisabled") == "false":
        tab.click("[name=later]")
        ids += tab.get_texts("#list a")
    return list(map(int, ids))


@pytest.fixture(scope="module")
def events(db, tmp_path_factory):
    """The page of 40 clusters, which lie on top of each other in three groups and at different times."""
    rng, rows = np.random.default_rng(0), []
    for k in range(40):
        start = datetime(2020, 1, 1) + timedelta(days=20 * k)
        for _ in range(rng.integers(4, 12)):
            location = (8 + 0.01 * (k % 4) + rng.uniform(0, 0.002), 47 + rng.uniform(0, 0.002))
            rows.append((location, KINDS[k % 3], start + timedelta(hours=int(rng.integers(96)))))
    rows += [
        (location, "alone", time + timedelta(days=30 * k)) for k, (location, _, time) in enumerate(rows[::5])
    ]
    coordinates, kinds, times = zip(*rows, strict=True)
    fill_table(db, coordinates, 4326, kind_of=("text", kinds), seen=("timestamp", times))
    options = {"eps": "500m", "min_points": 4, "group_by": "kind_of", "time": "seen", "time_eps": "7d"}
    assert dbscan_db.cluster(db, "t", **options).clusters == 40
    file = tmp_path_factory.mktemp("events") / "map.html"
    return dbscan_db.report(db, "t", file, credit="The city's open data, under its terms of use. " * 3).file


def test_list_sorts_and_pages_through_all_clusters(db, events, tab):
    def query_ordered_ids(by):
        query = f"SELECT cluster_id FROM t WHERE cluster_id > 0 GROUP BY 1 ORDER BY {by}, count(*) DESC, 1"
        return [label for (label,) in db.execute(query)]

    tab.open(events)
    assert list_cluster_ids(tab) == query_ordered_ids("count(*) DESC")
    for title, by in (("Start", "min(seen) DESC"), ("Start", "min(seen)"), ("kind_of", "min(kind_of)")):
        tab.click(f"[title$={title}]")
        assert list_cluster_ids(tab) == query_ordered_ids(by)
    tab.set_control("find", "37")
    start, end = db.execute("SELECT min(seen), max(seen) FROM t WHERE cluster_id = 37").fetchone()
    assert re.fullmatch(
        f"37 {KINDS[0]} .* {start:%Y-%m-%d %H:%M} {end:%Y-%m-%d %H:%M}", tab.get_text("#list tbody tr")
    )


def test_filters_match_sql_and_survive_reload(db, events, tab):
    tab.open(events)
    for name, value in {"group0": KINDS[1], "from": "2020-03-23", "to": "2020-09-19"}.items():
        tab.set_control(name, value)
    where = f"kind_of = '{KINDS[1]}' AND seen::date BETWEEN '2020-03-23' AND '2020-09-19'"
    ids, rows = db.execute(f"SELECT array_agg(DISTINCT cluster_id), count(*) FROM t WHERE {where}").fetchone()
    tab.wait_until("location.hash.includes('to=')")
    saved = tab.evaluate("location.hash")
    tab.click(".leaflet-control-zoom-in")
    tab.wait_until(f"location.hash != {saved!r}")
    view = "[report.map.getZoom(), ...Object.values(report.map.getCenter())]"
    before = tab.evaluate(view)
    for _ in range(2):
        assert sorted(list_cluster_ids(tab)) == ids
        assert re.match(f"{len(ids)} of 40 clusters and {rows} of ", tab.get_text("#matches"))
        assert {int(name[1:]) for name in tab.get_texts(".name")} <= set(ids)
        assert tab.evaluate(view) == pytest.approx(before, abs=1e-4)
        tab.reload()
        tab.wait_until_idle()
    tab.set_control("group0", "alone")
    assert find_map_colors(tab) == {NOISE_COLOR}


def test_link_highlights_cluster_and_its_dots_open_its_popup(db, events, tab):
    tab.open(events, state="#cluster=38")
    assert tab.get_text("[aria-current] a") == "38"
    assert tab.get_text(f"{POPUP} h3") == "Cluster 38"
    for lon, lat in db.execute("SELECT ST_X(geom), ST_Y(geom) FROM t WHERE cluster_id = 38"):
        assert click_map(tab, lon, lat).startswith("Cluster 38 ")
    tab.press("Escape")
    assert len(find_map_colors(tab)) == 1


@pytest.mark.parametrize("size", [(320, 640), (390, 844), (1280, 800)])
def test_popup_does_not_cover_the_selected_cluster(db, events, tab, size):
    tab.open(events, size, "#cluster=38")
    frame, popup = tab.get_box("#map"), tab.get_box(".leaflet-popup")
    assert frame["top"] <= popup["top"]
    for lon, lat in db.execute("SELECT ST_X(geom), ST_Y(geom) FROM t WHERE cluster_id = 38"):
        y = frame["top"] + tab.evaluate(f"report.map.latLngToContainerPoint([{lat}, {lon}]).y")
        assert popup["bottom"] < y < frame["bottom"]


def test_date_filter_keeps_the_columns_side_by_side(events, tab):
    tab.open(events)
    tab.set_control("from", "2020-03-23")
    assert "In dates" in tab.get_texts("#list thead th")
    assert tab.get_texts("#list.stacked") == []


def test_double_click_only_zooms(db, events, tab):
    tab.open(events)
    zoom = tab.evaluate("report.map.getZoom()")
    location = db.execute("SELECT ST_X(geom), ST_Y(geom) FROM t WHERE cluster_id = 38").fetchone()
    tab.double_click_at(*to_screen_position(tab, *location))
    tab.wait_until(f"report.map.getZoom() == {zoom + 1}")
    # Timers fire in order, so a pending click would take effect before this one.
    tab.evaluate("new Promise(resolve => setTimeout(resolve, 2 * DOUBLE_CLICK_TIMEOUT_MS))")
    assert tab.get_texts(f"{POPUP}, [aria-current]") == []


def test_date_without_time_filters_whole_days_and_small_area_is_in_square_meters(conn, draw, tab):
    times = [datetime(2024, 1, 1, 1) + timedelta(hours=12 * k) for k in range(8)]
    corners = [(0, 0), (1, 0), (0, 1), (1, 1)]
    coordinates = [(x * side + start, y * side) for side, start in ((2e-2, 8), (5e-5, 9)) for x, y in corners]
    fill_table(conn, coordinates, 4326, seen=("timestamp", times))
    dbscan_db.cluster(conn, "t", eps="5km", time="seen", time_eps="7d")
    tab.open(draw().file)
    assert [text.split()[1] for text in tab.get_texts("#list [data-heading=Area]")] == ["km²", "m²"]
    for name, value, row_count in (
        ("from", "2024-01-02", 6),
        ("to", "2024-01-03", 4),
        ("from_time", "12:00", 3),
    ):
        tab.set_control(name, value)
        assert f" {row_count} of 8 rows" in tab.get_text("#matches")


def test_link_keeps_the_area_of_a_flat_map_after_its_extent_changes(conn, draw, tab):
    fill_table(conn, [(k, k) for k in range(8)], 0)
    dbscan_db.cluster(conn, "t", eps=2, min_points=2)
    tab.open(draw().file)
    link = tab.wait_until("location.hash")
    conn.execute("UPDATE t SET geom = ST_Point(-900, 300) WHERE id < 3")
    dbscan_db.cluster(conn, "t", eps=2, min_points=2)
    tab.open(draw().file, state=link)
    tab.click("[name=outlines]")
    west, south, east, north = map(
        float,
        tab.wait_until("location.hash.includes('outlines') && location.hash").split("bounds=")[1].split(","),
    )
    assert (-10 < west < 0 < 7 < east < 17, -10 < south < 0 < 7 < north < 17) == (True, True)


def test_commands_of_a_files_sweep_run_one_after_another(cli, tab, tmp_path):
    (tmp_path / "rows.csv").write_text("lon,lat\n" + "8,47\n" * 4)
    cli("sweep", "rows.csv", "--eps", "5m,10m", "-o", "sweep.html", cwd=tmp_path)
    tab.open(tmp_path / "sweep.html")
    for _ in range(2):
        assert cli(*shlex.split(tab.get_text("code"))[1:], cwd=tmp_path).returncode == 0
        tab.click(".slider .next")
    assert sorted(path.name for path in tmp_path.glob("*.gpkg")) == [
        "labeled_10m_4.gpkg",
        "labeled_5m_4.gpkg",
    ]


def test_page_is_operable_by_keyboard(events, tab):
    tab.open(events)
    for _ in range(40):
        if tab.evaluate("document.activeElement.matches('#list a')"):
            break
        tab.press("Tab")
    first = tab.get_texts("#list a")[0]
    tab.press("Enter")
    tab.wait_until(f"location.hash.includes('cluster={first}&')")
    assert tab.get_text(f"{POPUP} h3") == f"Cluster {first}"
    tab.press("Escape")
    assert (tab.get_texts(POPUP), tab.get_text("[aria-current] a")) == ([], first)
    tab.press("Escape")
    tab.wait_until("!location.hash.includes('cluster')")
    assert tab.get_texts("[aria-current]") == []
    assert tab.evaluate("document.activeElement.innerText") == first


@pytest.mark.parametrize("size", [(320, 640), (390, 844), (820, 1180), (1280, 800), (844, 390)])
def test_layout_has_no_overflow_or_overlap(events, tab, size):
    tab.open(events, size, "#cluster=1")
    selector = "#layers, #credit, #clear, .leaflet-control-zoom, .leaflet-control-scale, header, #list"
    boxes = tab.evaluate(
        f"[...document.querySelectorAll('{selector}')].map(e => e.getBoundingClientRect().toJSON())"
    )
    for a, b in combinations(boxes, 2):
        overlap_x, overlap_y = (
            min(a[high], b[high]) - max(a[low], b[low])
            for low, high in (("left", "right"), ("top", "bottom"))
        )
        assert min(overlap_x, overlap_y) < 0.5
    overflow_script = """[...document.querySelectorAll('html, aside, aside :is(div, td, th, dd, p), #layers')]
        .filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.outerHTML.slice(0, 80))"""
    assert tab.evaluate(overflow_script) == []
    popup, frame = tab.get_box(".leaflet-popup"), tab.get_box("#map")
    assert frame["left"] <= popup["left"] < popup["right"] <= frame["right"]


def test_the_map_the_counts_and_the_command_follow_a_sweeps_sliders(conn, tab, tmp_path):
    coordinates = [(8 + x / 1e4, 47) for x in (0, 1, 2, 3, 20, 21, 22, 50)]  # 7.6 m to a step
    fill_table(conn, coordinates, 4326)
    sweep = dbscan_db.sweep("t", db=conn, eps="5m,10m,150m", min_points=[3, 4], file=tmp_path / "sweep.html")
    tab.open(sweep.file)
    assert tab.get_text("code") == "dbscan-db cluster public.t --eps 10m --min-points 3"
    for k, trial in enumerate(sweep.trials):
        tab.set_control("step0", k // 2)
        tab.set_control("step1", k % 2)
        run = dbscan_db.cluster(conn, "t", eps=trial.eps, min_points=trial.min_points, into=f"labels{k}")
        assert tab.get_text("code").endswith(f"--eps {trial.eps} --min-points {trial.min_points}")
        assert tab.get_text(".legend") == f"{run.core} core {run.border} border {run.noise} noise"
        assert find_map_colors(tab) == {*PALETTE[: run.clusters], NOISE_COLOR}
        label, role = conn.execute(f"SELECT cluster_id, role FROM labels{k} WHERE id = 5").fetchone()
        assert re.fullmatch(
            f"{f'Cluster {label}' if label else 'Noise'} .*{role}", click_map(tab, *coordinates[4])
        )
        tab.press("Escape")
    tab.evaluate("document.querySelector('[name=step0]').focus()")
    tab.press("ArrowLeft")
    tab.wait_until_idle()
    assert tab.get_texts(".slider") == ["eps 10m", "min points 4"]


def test_clicks_work_across_antimeridian(conn, draw, tab):
    coordinates = [(179.999, -17), (-179.999, -17), (179.999, -17.002), (179.99, -17), (179.99, -17.001)]
    fill_table(conn, [*coordinates, (179.995, -17.005)], 4326)
    dbscan_db.cluster(conn, "t", eps="250m", min_points=2)
    tab.open(draw().file)
    assert find_map_colors(tab) == {*PALETTE[:2], NOISE_COLOR}
    assert tab.evaluate("document.getElementById('k-distance').naturalWidth") > 0
    assert click_map(tab, 179.995, -17.005) == "Noise This row noise id 6"
    assert re.fullmatch(
        "Cluster 1 Rows 3 Core rows 3 Area 23,... m² This row core id 2", click_map(tab, 180.001, -17)
    )
    assert click_map(tab, 179.9995, -17.0005).endswith("m²")
    tab.click("#clear")
    tab.click("#all")
    tab.click("[name=noise]")
    assert find_map_colors(tab) == {*PALETTE[:2]}
    zoom = tab.evaluate("report.map.getZoom()")
    tab.click("#list tbody tr:nth-child(2)")
    assert (tab.get_text(f"{POPUP} h3"), tab.evaluate("report.map.getZoom()") > zoom) == ("Cluster 2", True)
    tab.click("#all")
    assert tab.evaluate("report.map.getZoom()") == zoom


def test_coincident_rows_show_color_and_cluster_of_top_row(conn, draw, tab):
    stack, corners = (8, 47), [(7.998, 46.998), (8.004, 47.003)]
    coordinates = [stack] * 49 + [(8.001, 47)] + [(8.002, 47)] * 4 + corners
    fill_table(conn, coordinates, 4326, g=("text", ["b"] * 3 + ["a"] * 53))
    dbscan_db.cluster(conn, "t", eps="100m", min_points=50, group_by="g")
    tab.open(draw().file)
    assert get_screen_color(tab, *stack) == BORDER_COLOR
    keys = ", ".join(map(str, range(4, 50)))
    assert re.fullmatch(
        f"Cluster 1 .* 49 rows here 46 border id {keys} 3 noise id 1, 2, 3", click_map(tab, *stack)
    )


def test_name_is_positioned_on_its_cluster(conn, draw, tab):
    """Each of two interlocked arches has its center on the other."""
    arch = [(x, 0) for x in range(21)] + [(x, y) for x in (0, 20) for y in range(1, 21)]
    coordinates = [(8 + x / 1e3, y / 1e3) for x, y in arch + [(x + 10, 25 - y) for x, y in arch]]
    fill_table(conn, coordinates, 4326)
    dbscan_db.cluster(conn, "t", eps="120m", min_points=2)
    tab.open(draw().file)
    assert tab.get_texts(".name") == ["#1", "#2"]
    dots = KDTree([to_screen_position(tab, *location) for location in coordinates[::3]])
    for k in (0, 1):
        box = tab.get_box(f".name:nth-child({k + 1})")
        gap, row = dots.query([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])
        assert (3 * row // len(arch), gap < 50) == (k, True)


@pytest.mark.parametrize("keys", [(0, 1 - 2**30, 2**30 - 1), (0, -(2**30), 2**62 + 1)])
def test_popup_shows_any_integer_key(conn, draw, tab, keys):
    coordinates = [(8, 47), (9, 47), (10, 47), (4, 44), (14, 50)]  # the last two leave space for the popups
    fill_table(conn, coordinates, 4326, k=("bigint UNIQUE NOT NULL", [*keys, 1, 2]))
    dbscan_db.cluster(conn, "t", eps="1m", key="k")
    tab.open(draw().file)
    assert [click_map(tab, 8 + k, 47).split()[-1] for k in range(3)] == list(map(str, keys))


@pytest.mark.parametrize("limit", ["page._MAX_DATA_CHARACTERS", "contents.MAX_TEXT_KEYS"])
def test_click_hits_polygon_interior_but_not_hole(conn, draw, tab, monkeypatch, limit):
    fill_table(conn, [make_square(1, 1), "POLYGON((2 1,9 1,9 9,2 9,2 1),(3 3,8 3,8 8,3 8,3 3))"], 4326)
    conn.execute("ALTER TABLE t ALTER id TYPE text")
    dbscan_db.cluster(conn, "t", intersects=True)
    monkeypatch.setattr(f"dbscan_db.reports.{limit}", 0)
    tab.open(draw().file)
    assert click_map(tab, 5, 2).endswith("This row core")
    assert click_map(tab, 5, 5).endswith("km²")
    assert "does not show a row's id" in tab.get_text(".note")


def test_markup_in_names_is_escaped(conn, draw, tab):
    name, keys = f'"{MARKUP}"', [f"{MARKUP}{k}" for k in range(4)]
    fill_table(conn, [(8, 47)] * 4, 4326, table=name, g=("text", [MARKUP] * 4), k=("text", keys))
    conn.execute(f"ALTER TABLE {name} RENAME k TO {name}")
    dbscan_db.cluster(conn, name, eps="1m", group_by="g", key=name)
    options = {"table": name, "credit": MARKUP, "names": {1: MARKUP}}
    assert find_image_colors(draw("png", **options).file) >= {PALETTE[0]}
    tab.open(draw(**options).file)
    tab.set_control("group0", MARKUP)
    assert tab.evaluate("document.title") == f"Clusters in {MARKUP}"
    assert tab.get_text(".name") == tab.get_text("#credit") == MARKUP
    assert click_map(tab, 8, 47).count(MARKUP) == 7
    assert tab.evaluate("document.querySelectorAll('img[src=x]').length") == 0


@contextmanager
def serve_tiles(status):
    """Serve tiles with HTTP `status`. Yield the server's origin and the list of requested paths."""
    seen, tile = [], io.BytesIO()
    imsave(tile, np.zeros((2, 2)), format="png")

    class Tiles(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(tile.getvalue() if status == 200 else b"Forbidden")

    with ThreadingHTTPServer(("127.0.0.1", 0), Tiles) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


@pytest.mark.parametrize("status", [200, 403])
def test_the_base_map_is_fetched_only_once_it_is_turned_on(conn, draw, browser, status):
    fill_table(conn, [(500_000 + k, 5_200_000) for k in range(4)])
    dbscan_db.cluster(conn, "t", eps=1000)
    with serve_tiles(status) as (origin, seen):
        browser.open(draw(tiles=origin + "/{z}/{x}/{y}.png").file)
        assert browser.requested_urls == seen == []
        browser.click("#base")
        browser.wait_until("[...document.querySelectorAll('.base img')].every(tile => tile.complete)")
        browser.wait_until_idle()
        assert (f"did not load from {origin}" in browser.get_text("#no-tiles")) == (status == 403)
        browser.click("#base")
        assert browser.get_texts("#no-tiles") == []
    zoom, x, _ = map(int, re.findall(r"\d+", seen[0]))
    assert x / 2**zoom * 360 - 180 == pytest.approx(9, abs=0.01)  # the middle of UTM zone 32


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)
def test_a_million_rows_fit_in_15_mb(conn, draw, tab):
    conn.execute(
        """SELECT setseed(0);
        CREATE TABLE t AS SELECT id, ST_Point(random() * 300 - 150, random() * 120 - 60, 4326) AS geom
        FROM generate_series(1, 1000000) id;
        ALTER TABLE t ADD PRIMARY KEY (id)"""
    )
    dbscan_db.cluster(conn, "t", eps="16km", into="labels")
    file = Path(draw(into="labels").file)
    assert file.stat().st_size < 15e6
    lon, lat, label = conn.execute(
        "SELECT ST_X(geom), ST_Y(geom), cluster_id FROM t JOIN labels USING (id) WHERE role = 'core' LIMIT 1"
    ).fetchone()
    tab.open(file)
    assert tab.evaluate("report.data.rows.count") == 1_000_000
    tab.evaluate(f"report.map.setView([{lat}, {lon}], 14, {{animate: false}}) && 0")
    assert click_map(tab, lon, lat).startswith(f"Cluster {label} ")


@pytest.mark.real_data
def test_chicago_reports_show_expected_clusters(conn, draw, tab, shared_data):
    dbscan_db.load(conn, shared_data / "chicago_assaults.csv.gz", "t")
    options = {"eps": "500m", "group_by": "category", "time": "time", "time_eps": "7d"}
    dbscan_db.cluster(conn, "t", min_points=8, into="bursts", **options)
    tab.open(draw(into="bursts").file)
    assert len(set(list_cluster_ids(tab))) == 157
    tab.click("[title$=Area]")
    tab.click("[title$=Rows]")
    tab.click("#list a")
    label = tab.get_text("[aria-current] a")
    dots = conn.execute(
        f"SELECT lon, lat FROM t JOIN bursts USING (id) WHERE cluster_id = {label}"
    ).fetchall()
    assert [click_map(tab, *dot).split()[1] for dot in dots] == [label] * 22

    dbscan_db.cluster(conn, "t", eps="150m", min_points=50, into="dense")
    tab.open(draw(into="dense").file)
    tab.evaluate("report.map.setView([41.9694, -87.7005], 17, {animate: false}) && 0")
    assert "46 rows here 46 border id 6402, " in click_map(tab, -87.7005, 41.9694)

    dbscan_db.cluster(conn, "t", eps="150m", min_points=10, where="category='education'")
    tab.open(draw().file)
    assert tab.get_text("header .figures").endswith("in a cluster 77.8%")

"""The page of hot spots in real browsers: links, significance, names and history."""

from datetime import date, timedelta

import pytest
from oracle import fill_table
from reports.pictures import find_map_colors

import dbscan_db

pytestmark = pytest.mark.system

NAME = "Café Große <img src=x onerror=alert(1)>"
OUTBREAK_WEEK, FIRST_DAY = 3, date(2024, 1, 1)
OUTBREAK_DAY = FIRST_DAY + timedelta(weeks=OUTBREAK_WEEK)
PHONE_SIZE = 390, 844


@pytest.fixture(scope="module")
def pages(db, tmp_path_factory):
    """The pages of weeks 2 to 5 and of weeks 0 to 7. Three hot spots are chronic, and one is an outbreak."""
    rows = [
        (
            (8 + spot / 20 + k % 5 / 1e3, 47 + spot / 80 + k // 5 / 1e3),
            FIRST_DAY + timedelta(7 * week + k % 7),
            "ab"[spot % 2],
        )
        for week in range(8)
        for spot, size in enumerate((14, 21, 28, 20 * (week == OUTBREAK_WEEK)))
        for k in range(size)
    ]
    coordinates, days, kinds = zip(*rows, strict=True)
    fill_table(db, coordinates, 4326, day=("date", days), category=("text", kinds))
    options = {"eps": "300m", "time": "day", "period": "week", "group_by": "category", "simulations": 19}
    directory, files = tmp_path_factory.mktemp("spots"), []
    for table, where in (("earlier", "day BETWEEN '2024-01-15' AND '2024-02-11'"), ("spots", None)):
        dbscan_db.hotspots(db, "t", into=table, where=where, **options)
        db.execute(f"ALTER TABLE {table} ADD title text")
        db.execute(f"UPDATE {table} SET title = %s WHERE size = 20", [NAME])
        files.append(dbscan_db.report(db, table, directory / f"{table}.html", name_column="title").file)
    return files


def test_link_reopens_period_area_sort_and_search_on_a_phone_after_a_rebuild(pages, tab):
    tab.open(pages[0])
    for selector in (".previous", ".previous", "[title$=Status]", ".leaflet-control-zoom-in"):
        tab.click(selector)
    tab.set_control("group0", "b")
    tab.set_control("find", "new")
    link = tab.wait_until("location.hash.includes('find=') && location.hash")
    bounds = tab.evaluate("report.map.getBounds().pad(-0.01).toBBoxString()").split(",")
    tab.open(pages[1], PHONE_SIZE, link)
    assert tab.get_text(".slider b") == f"week of {OUTBREAK_DAY}"
    assert tab.evaluate("report.map.getBounds().contains([[{1}, {0}], [{3}, {2}]])".format(*bounds))
    assert tab.get_text("[aria-sort=ascending]") == "Status"
    assert tab.get_texts("#list [data-heading=Name]") == [NAME]
    assert tab.get_texts(".figures dd") == ["2", "41", "1"]
    tab.open(pages[0], state="#period=2024-01-01")
    assert "no period 2024-01-01" in tab.get_text("#link-note")


def test_link_to_the_last_period_names_it(pages, tab):
    tab.open(pages[0])
    assert tab.wait_until("location.hash").startswith("#period=2024-02-05&")


def test_significant_hot_spots_are_marked_and_filtered(pages, tab):
    tab.open(pages[1], state=f"#period={OUTBREAK_DAY}")
    assert tab.get_texts("#list .significant [data-heading=Name]") == [NAME]
    assert {"Expected", "Relative risk", "p"} <= set(tab.get_texts("#list thead th"))
    assert find_map_colors(tab, ["#1c2430"])
    tab.click("[name=significant]")
    assert (tab.get_texts(".figures dd"), len(tab.get_texts("#list a"))) == (["1", "20", "1"], 1)
    assert tab.get_text(".legend") == "1 new 0 stable 0 gone"
    tab.click("[name=significant]")
    tab.click(".previous")
    assert not find_map_colors(tab, ["#1c2430"])


@pytest.mark.parametrize("size", [PHONE_SIZE, (1280, 800)])
def test_search_finds_other_periods_and_history_stays_in_view(pages, tab, size):
    tab.open(pages[1], size)
    tab.set_control("find", "cafe grosse")
    assert tab.get_texts("#other-periods button") == [f"week of {OUTBREAK_DAY}"]
    tab.click("#other-periods button")
    assert tab.get_text(".name") == NAME
    for expected in ("Status new Rows 20", "Status gone Rows 0", "not a hot spot in this period"):
        assert NAME in tab.get_text("#history h3")
        assert expected in tab.get_text("#history .values")
        assert tab.evaluate("document.getElementById('history').getBoundingClientRect().bottom") < size[1] + 1
        tab.click(".next")
    tab.click(".bars button")
    assert tab.get_text("#history .values").endswith("significant")


@pytest.mark.parametrize("width", [320, 768])
def test_slider_does_not_cover_its_label(pages, tab, width):
    tab.open(pages[1], (width, 640))
    label, slider = tab.get_box(".slider b"), tab.get_box(".slider input")
    assert label["bottom"] <= slider["top"] and label["right"] <= width
    assert tab.evaluate("document.documentElement.scrollWidth") <= width


def test_tabbing_to_the_slider_keeps_the_figures_in_view(pages, tab):
    tab.open(pages[1], (1280, 500))
    tab.press("Tab")
    tab.press("Tab")
    assert tab.evaluate("[document.activeElement.name, document.querySelector('aside').scrollTop]") == [
        "step0",
        0,
    ]

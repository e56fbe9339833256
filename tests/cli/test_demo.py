"""The demo, on the real GeoNames data where that matters and on a few synthetic towns elsewhere."""

import base64
import json
import re
import zlib

import pytest

from dbscan_db import InputError, demo, embedded
from dbscan_db.postgis.connect.database import open_url


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def synthetic_towns(monkeypatch):
    """Two rows of villages, about 550 m apart within each row, and one lone city."""
    rows = [
        demo.Settlement(100 * lat + i, f"{name} {i}", "Erewhon", 1000 - abs(i - 3), i / 200, lat)
        for name, lat, count in [("Small", 1, 12), ("L'Grand\t\\", 2, 15), ("Lone", 3, 1)]
        for i in range(count)
    ]
    monkeypatch.setattr(demo, "read_settlements", lambda: rows)


def test_clusters_are_ranked_by_size_and_named_after_their_most_populous_town(url, synthetic_towns):
    first = demo.demo(url)
    assert [region[1:] for region in first.largest] == [
        ("L'Grand\t\\ 3", "Erewhon", 15),
        ("Small 3", "Erewhon", 12),
    ]
    assert first.result.noise == 1
    second = demo.demo(url)
    assert (second.largest, second.result.written) == (first.largest, 0)


def test_the_report_replaces_no_file(url, synthetic_towns, tmp_path):
    (existing_file := tmp_path / "dbscan_db_demo.html").write_text("mine")
    with pytest.raises(InputError, match="-o"):
        demo.demo(url, file=existing_file)
    report = demo.demo(url).report
    assert (report.name, existing_file.read_text()) == ("dbscan_db_demo_2.html", "mine")
    page = report.read_text("utf-8")
    compressed_parts = re.findall(r'"(eF[\w+/=]+)"', page)  # the page's data, in zlib and base 64
    assert demo.CREDIT in page
    assert any(b"Small 3" in zlib.decompress(base64.b64decode(part)) for part in compressed_parts)


@pytest.mark.parametrize("relation_kind", ["TABLE", "VIEW"])
def test_user_table_of_the_same_name_is_not_replaced(url, conn, synthetic_towns, relation_kind):
    conn.execute(f"CREATE {relation_kind} dbscan_db_demo AS SELECT 1 AS mine")
    with pytest.raises(InputError, match="`table`"):
        demo.demo(url)
    assert demo.demo(url, "Other 100%").result.clusters == 2
    assert conn.execute("TABLE dbscan_db_demo").fetchall() == [(1,)]


def test_renamed_demo_table_is_not_replaced(url, conn, synthetic_towns):
    demo.load_places(url)
    conn.execute("ALTER TABLE dbscan_db_demo RENAME TO mine")
    with pytest.raises(InputError, match="did not make it"):
        demo.demo(url, "mine")


def test_command_uses_embedded_server_regardless_of_environment(cli, conn, data_directory, tmp_path):
    process = cli("demo")
    assert process.returncode == 0, process.stderr
    assert "Milan, Italy" in process.stdout
    assert (tmp_path / "dbscan_db_demo.html").as_uri() in process.stdout
    assert "GeoNames" in process.stdout and "CC BY 4.0" in process.stdout
    assert conn.execute("SELECT to_regclass('dbscan_db_demo')").fetchone() == (None,)

    second = json.loads(cli("demo", "--json", "--db", embedded.url()).stdout)
    assert (second["written"], len(second["largest"])) == (0, 10)
    with open_url(embedded.url()) as embedded_conn:
        count, rome = embedded_conn.execute(
            "SELECT count(*), min(ST_Y(geom)) FILTER (WHERE (name, country) = ('Rome', 'Italy')) "
            "FROM dbscan_db_demo"
        ).fetchone()
    assert count == second["rows"] > 200_000
    assert rome == pytest.approx(41.9, abs=0.1)

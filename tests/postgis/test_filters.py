"""A comment reveals none of a run's SQL, and a different filter is still detected."""

import live
import pytest
from live import NEAR, assert_refused, fetch_value
from oracle import fill_table, read_column

import dbscan_db
from dbscan_db import InputError

OUTPUTS = [{}, {"role_column": "role"}, {"into": "labels"}]
COMMENTS = "SELECT array_agg(description ORDER BY description) FROM pg_description WHERE description LIKE 'dbscan_db:%'"


@pytest.fixture
def tenants(conn):
    fill_table(conn, [0, 1, 2, 9, 50, 51, 52, 59], tenant=("int", [17] * 4 + [18] * 4))


@pytest.mark.parametrize("output", OUTPUTS)
def test_comments_do_not_depend_on_the_sql(conn, tenants, output):
    comments = []
    for number in (17, 16):
        sql_options = {
            "where": f"tenant <= 17 AND tenant >= {number}",
            "predicate": f"a.tenant + b.tenant > {number}",
            "aggregate": [f"top=max(tenant + {number})"],
        }
        dbscan_db.cluster(conn, "t", summary="s", **NEAR, **output, **sql_options)
        comments.append(fetch_value(conn, COMMENTS))
    assert comments[0] == comments[1]
    assert '"where": true' in comments[0][0]
    assert fetch_value(conn, "SELECT top FROM s") == 33


@pytest.mark.parametrize("output", OUTPUTS)
def test_another_filter_does_not_replace_the_labels(conn, tenants, output):
    dbscan_db.cluster(conn, "t", where="tenant = 17", **NEAR, **output)
    assert_refused(conn, "another `where`.*`overwrite`", where="tenant = 18", **output)
    assert_refused(conn, "another `where`.*`overwrite`", **output)
    conn.execute("UPDATE t SET tenant = 19 WHERE id = 1")
    assert dbscan_db.cluster(conn, "t", where="tenant = 17", **NEAR, **output).rows == 3
    assert dbscan_db.cluster(conn, "t", where="tenant = 18", overwrite=True, **NEAR, **output).rows == 4


@pytest.mark.parametrize("where", ["seen > now() - interval '1 day'", "seen >= CURRENT_DATE - 1"])
def test_a_rolling_filter_may_exclude_every_labeled_row(conn, where):
    fill_table(conn, [0, 1, 50, 51], seen=("timestamptz", ["infinity"] * 2 + ["2020-01-01"] * 2))
    dbscan_db.cluster(conn, "t", where=where, **NEAR)
    conn.execute("UPDATE t SET seen = CASE WHEN id > 2 THEN now() ELSE '2020-01-01' END")
    dbscan_db.cluster(conn, "t", where=where, **NEAR)
    assert read_column(conn) == [None, None, 2, 2]
    assert_refused(conn, "another `where`", where="id < 3")
    dbscan_db.cluster(conn, "t", where="id < 3", overwrite=True, **NEAR)
    assert_refused(conn, "another `where`", where=where)


def test_another_filter_does_not_replace_hot_spots(conn, tenants):
    options = {"into": "spots", **NEAR}
    for _ in range(2):
        dbscan_db.hotspots(conn, "t", where="tenant = 17", **options)
    before = live.dump_database(conn)
    with pytest.raises(InputError, match="another `where`"):
        dbscan_db.hotspots(conn, "t", where="tenant = 18", **options)
    assert live.dump_database(conn) == before


@pytest.mark.parametrize("output", OUTPUTS)
def test_quality_detects_a_different_filter(conn, tenants, output, caplog):
    dbscan_db.cluster(conn, "t", where="tenant = 17", **NEAR, **output)
    location = {"into": output.get("into")}
    dbscan_db.quality(conn, "t", where="tenant = 17", **location)
    assert "same rows" not in caplog.text
    with pytest.raises(InputError, match="not made with this `where`"):
        dbscan_db.quality(conn, "t", where="tenant = 18", **location)
    dbscan_db.quality(conn, "t", where="tenant > 0", **location)
    assert "does not select the same rows" in caplog.text


@pytest.mark.parametrize("output", OUTPUTS)
def test_predict_refuses_another_predicate(conn, output):
    fill_table(conn, [0, 1, 2, 3], kind_id=("int", [1, 1, 2, 2]))
    fill_table(conn, [1.5], table="new", kind_id=("int", [2]))
    dbscan_db.cluster(conn, "t", predicate="a.kind_id = b.kind_id", **NEAR, **output)
    with pytest.raises(InputError, match="do not give the clusters"):
        dbscan_db.predict(conn, "t", "new", into=output.get("into"), predicate="a.kind_id > 0")
    dbscan_db.predict(conn, "t", "new", into=output.get("into"), predicate="a.kind_id = b.kind_id")
    assert read_column(conn, table="new") == [2]

"""`time` as text or in several columns of a table, and `time_eps` on dates."""

from datetime import UTC, date, datetime

import pytest
from oracle import STRATEGIES, cluster_table, fill_table, filter_by_role, get_cluster_members, limit_tile_rows

import dbscan_db
from dbscan_db import InputError, jobs

PAIRS = {"eps": 5, "min_points": 2}
DAYS = ["2025-08-01", "2025-08-01", "2025-08-01", "2025-08-02", "2025-08-02"]


def create_rows(conn, types, rows):
    """Create t with coincident points and one column for each of `types`. Return the value for `time`."""
    columns = dict(zip("abcdef", zip(types, zip(*rows, strict=True), strict=True), strict=False))
    fill_table(conn, [0] * len(rows), **columns)
    return ",".join(columns)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("types", "times"),
    [
        (("date", "time"), ["01:12", "01:12", "23:48", "00:54", None]),
        (("date", "int"), [112, 112, 2348, 54, None]),
        (("timestamp", "float8"), [112, 112, 2348, 54, "NaN"]),
        (("text", "text"), ["0112", "1:12", "23:48:00.5", " 54", " "]),
    ],
)
def test_date_and_time_of_day_are_combined(conn, strategy, types, times):
    time = create_rows(conn, types, list(zip(DAYS, times, strict=True)))
    labels = cluster_table(conn, time=time, time_eps="6h", strategy=strategy, **PAIRS)
    assert (get_cluster_members(labels), filter_by_role(labels, "skipped")) == ([{1, 2}, {3, 4}], {5})


@pytest.mark.parametrize(
    ("types", "row", "expected"),
    [
        (["text"], ["2025-03"], date(2025, 3, 1)),
        (["varchar(20)"], ["2024-02-29"], date(2024, 2, 29)),
        (["text"], ["2025-03-04T05:06"], datetime(2025, 3, 4, 5, 6)),
        (["text"], ["2025-03-04 05:06:07+02:00"], datetime(2025, 3, 4, 3, 6, 7, tzinfo=UTC)),
        (["int"] * 2, [2025, 3], date(2025, 3, 1)),
        (["int8", "numeric", "text"], [2025, 3, "04"], date(2025, 3, 4)),
        (["int2"] * 4, [2025, 3, 4, 5], datetime(2025, 3, 4, 5)),
        (["float8"] * 6, [2025, 3, 4, 5, 6, 7.5], datetime(2025, 3, 4, 5, 6, 7, 500_000)),
    ],
)
def test_summary_has_the_combined_time(conn, types, row, expected):
    time = create_rows(conn, types, [row, row])
    for _ in range(2):
        dbscan_db.cluster(conn, "t", time=time, time_eps="0d", summary="s", **PAIRS)
        assert conn.execute("SELECT start_time, end_time FROM s").fetchall() == [(expected, expected)]


@pytest.mark.parametrize(
    ("types", "valid", "impossible"),
    [
        (["int"] * 3, [2025, 1, 1], [[2025, 2, 29], [2025, 13, 1], [0, 1, 1], [2025, 1, -9]]),
        (["float8"] * 3, [2025, 1, 1], [[2025, 1.5, 1], ["Infinity", 1, 1], [1e300, 1, 1]]),
        (["int"] * 5, [2025, 1, 1, 0, 0], [[2025, 1, 1, 24, 0], [2025, 1, 1, 0, 60]]),
        (["date", "int8"], [DAYS[0], 0], [[DAYS[0], 1275], [DAYS[0], 2**40]]),
        (["text"] * 2, [DAYS[0], "0"], [[DAYS[0], "25:00"], [DAYS[0], "noon"], ["1/2/2025", "0"]]),
        (["text"], ["2025-01"], [["2025-13"], ["today"], ["2025-02-30 10:00"], ["2025-01-01 10:61Z"]]),
    ],
)
def test_impossible_time_is_refused_unless_filtered(conn, types, valid, impossible):
    for row in impossible:
        options = PAIRS | {"time": create_rows(conn, types, [row, valid, valid]), "time_eps": "1d"}
        with pytest.raises(InputError, match="id = 1 has an impossible date or time in a"):
            cluster_table(conn, **options)
        for strategy in STRATEGIES:
            labels = cluster_table(conn, where="id > 1", strategy=strategy, **options)
            assert get_cluster_members(labels) == [{2, 3}]


def test_column_with_a_comma_in_its_name_takes_precedence(conn):
    fill_table(conn, [0, 0], a=("int", [1, 9]), b=("int", [1, 9]), **{'"a,b"': ("date", DAYS[:2])})
    assert get_cluster_members(cluster_table(conn, time="a,b", time_eps="0d", **PAIRS)) == [{1, 2}]


def test_tiles_match_one_pass(conn):
    indices = range(600)
    fill_table(conn, indices, day=("date", DAYS[:1] * 600), hhmm=("int", [k // 30 * 100 for k in indices]))
    options = {"eps": 1, "min_points": 2, "time": "day,hhmm", "time_eps": "30min"}
    expected = cluster_table(conn, **options)
    with limit_tile_rows(100):
        assert cluster_table(conn, strategy="block", **options) == expected
    assert len(get_cluster_members(expected)) == 20


def test_incremental_job_runs_in_full_and_gives_the_reason(conn):
    time = create_rows(conn, ["date", "int"], [(DAYS[0], 100), (DAYS[0], 900)])
    jobs.add(conn, "j", "t", incremental=True, time=time, time_eps="1h", **PAIRS)
    assert jobs.run(conn, "j").clusters == 0
    conn.execute("UPDATE t SET b = 130 WHERE id = 2")
    result = jobs.run(conn, "j")
    assert result.clusters == 1
    assert "several columns" in result.why_full


@pytest.mark.parametrize(("types", "row"), [(["date"], DAYS[:1]), (["int"] * 3, [2025, 1, 1])])
@pytest.mark.parametrize("time_eps", ["6h", "3m", "1.5d"])
def test_part_of_a_day_is_refused_on_dates(conn, types, row, time_eps):
    time = create_rows(conn, types, [row])
    with pytest.raises(InputError, match="holds whole days"):
        cluster_table(conn, time=time, time_eps=time_eps, **PAIRS)


@pytest.fixture
def three_dates(conn):
    create_rows(conn, ["date"], [["2025-01-01"], ["2025-01-02"], ["2025-01-04"]])


def test_job_saved_with_part_of_a_day_keeps_its_labels(conn, three_dates):
    jobs.add(conn, "j", "t", time="a", time_eps="1d", **PAIRS)
    jobs.run(conn, "j")
    conn.execute("""UPDATE dbscan_db.jobs SET options = options || '{"time_eps": "47h"}'""")
    jobs.edit(conn, "j", every="1h")
    result = jobs.run(conn, "j")
    assert (result.clusters, result.noise, result.written) == (1, 1, 0)
    with pytest.raises(InputError, match="holds whole days"):
        jobs.edit(conn, "j", time_eps="46h")


def test_labels_stored_with_part_of_a_day_keep_their_meaning(conn, three_dates):
    dbscan_db.cluster(conn, "t", time="a", time_eps="1d", **PAIRS)
    (comment,) = conn.execute("SELECT col_description('t'::regclass, 4)").fetchone()
    assert '"1d"' in comment
    conn.execute(f"COMMENT ON COLUMN t.cluster_id IS $${comment.replace('"1d"', '"47h"')}$$")
    fill_table(conn, [0, 0], table="new", a=("date", ["2025-01-03", "2025-01-04"]))
    dbscan_db.predict(conn, "t", "new")
    assert conn.execute("SELECT cluster_id FROM new ORDER BY id").fetchall() == [(1,), (None,)]

"""Repeated calls in one transaction must not exhaust the server's lock table."""

import pytest

OPTIONS = "key => 'id', eps => '3m', min_points => 3"


@pytest.mark.parametrize(
    "call",
    [
        f"SELECT dbscan_cluster('t', {OPTIONS}, summary => 's')",
        f"SELECT dbscan_cluster('t', {OPTIONS}, summary => 's', into_table => 'l', aggregate => 'total=sum(id)')",
        f"SELECT dbscan_hotspots('t', {OPTIONS}, into_table => 's')",
        "SELECT count(*) FROM dbscan_labels('SELECT id, geom FROM t', eps => '3m', min_points => 3)",
        "SELECT * FROM dbscan_suggest('t')",
    ],
    ids=["summary", "aggregate", "hotspots", "labels", "suggest"],
)
def test_the_lock_count_does_not_grow_with_the_calls(sql, call):
    sql.execute("""CREATE TABLE t AS
        SELECT id, ST_Point(id / 4 * 50 + id % 2, id % 4 / 2, 32632) AS geom FROM generate_series(0, 19) id;
        ALTER TABLE t ADD PRIMARY KEY (id)""")
    lock_counts = []
    for _ in range(5):
        sql.execute(call)
        lock_counts.append(
            sql.execute("SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()").fetchone()
        )
    assert lock_counts[2:] == [lock_counts[2]] * 3

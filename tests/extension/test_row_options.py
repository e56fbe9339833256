"""A time in parts and `skip_invalid` in the SQL functions."""

from oracle import fill_table, read_column

ARGUMENTS = "eps => '1km', min_points => 2, time_column => 'day,hhmm', time_eps => '6h', skip_invalid => true"
EXPECTED = [1, 1, 2, 2, None]


def create_detections(sql):
    days = ["2025-08-01"] * 3 + ["2025-08-02"] * 2
    points = [(11, 48)] * 4 + [(181, 91)]
    fill_table(sql, points, 4326, day=("date", days), hhmm=("int", [112, 112, 2348, 54, 54]))


def test_cluster_combines_parts_and_skips_invalid_rows(sql):
    create_detections(sql)
    (result,) = sql.execute(f"SELECT dbscan_cluster('t', {ARGUMENTS})").fetchone()
    assert (read_column(sql), result["skipped"]) == (EXPECTED, 1)


def test_labels_combines_parts_and_skips_invalid_rows(sql):
    create_detections(sql)
    rows = sql.execute(f"SELECT cluster_id FROM dbscan_labels('TABLE t', {ARGUMENTS}) ORDER BY id")
    assert [cluster_id for (cluster_id,) in rows] == EXPECTED

"""Several columns in `group_by` act as one column that holds their combination."""

import json
import random
from datetime import date

import pandas as pd
import pytest
from oracle import (
    STRATEGIES,
    cluster_table,
    compute_expected_labels,
    fill_table,
    limit_tile_rows,
    read_column,
)

import dbscan_db

SAME_GROUP = "a.team IS NOT DISTINCT FROM b.team AND a.day IS NOT DISTINCT FROM b.day"
OPTIONS = {"eps": 1.5, "min_points": 3}


def create_grouped_table(conn, table="t", seed=0):
    rng = random.Random(seed)
    points = [(rng.uniform(0, 12), rng.uniform(0, 12)) for _ in range(400)]
    teams = rng.choices(["a", "a,b", "", None], k=400)
    days = rng.choices([date(2020, 1, 1), date(2020, 1, 2), None], k=400)
    fill_table(
        conn, points, kind="geometry(Point, 32632)", table=table, team=("text", teams), day=("date", days)
    )
    conn.execute(f"ALTER TABLE {table} ADD pair text; UPDATE {table} SET pair = ROW(team, day)::text")
    return pd.DataFrame(points, columns=["x", "y"]).assign(team=teams, day=pd.to_datetime(days))


def test_every_strategy_and_a_frame_agree_with_the_oracle(db, module_url):
    frame = create_grouped_table(db)
    expected = compute_expected_labels(
        db, f"ST_DWithin(a.geom, b.geom, 1.5) AND {SAME_GROUP}", "a.geom <-> b.geom", min_points=3
    )
    assert len({cluster for cluster, _ in expected.values()}) > 5
    for strategy in STRATEGIES:
        assert (
            cluster_table(db, module_url, group_by="team,day", strategy=strategy, workers=2, **OPTIONS)
            == expected
        )
    with limit_tile_rows(150):
        assert cluster_table(db, module_url, group_by=["team", "day"], **OPTIONS) == expected
    actual = dbscan_db.labels(frame, x="x", y="y", crs=32632, group_by=["team", "day"], **OPTIONS)
    assert actual["role"].tolist() == [expected[key][1] for key in sorted(expected)]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_predict_and_suggest_treat_group_columns_as_one(db, strategy):
    create_grouped_table(db)
    create_grouped_table(db, "new", 1)
    actual = []
    for group_by in (["team", "day"], "pair"):
        dbscan_db.cluster(db, "t", group_by=group_by, overwrite=True, **OPTIONS)
        dbscan_db.predict(db, "t", "new", overwrite=True, strategy=strategy)
        actual.append((read_column(db, table="new"), dbscan_db.suggest(db, "t", group_by=group_by).eps))
    assert actual[0] == actual[1]
    assert any(actual[0][0])


def test_one_column_is_recorded_as_a_name(db):
    create_grouped_table(db)
    dbscan_db.cluster(db, "t", group_by=["team"], **OPTIONS)
    (comment,) = db.execute(
        "SELECT max(col_description('t'::regclass, k)) FROM generate_series(1, 9) k"
    ).fetchone()
    assert json.loads(comment.removeprefix("dbscan_db: "))["options"]["group_by"] == "team"


def test_summary_and_report_support_several_group_columns(db, tmp_path):
    create_grouped_table(db)
    result = dbscan_db.cluster(db, "t", group_by="team,day", summary="s", **OPTIONS)
    assert len(dbscan_db.summary(db, "s")) == result.clusters
    dbscan_db.report(db, "t", tmp_path / "t.html")
    assert "with the same team and day" in (tmp_path / "t.html").read_text()

"""A sweep matches one run per setting, and DBSCAN's definition."""

import html
import json
import random
import re
import shlex
from collections import Counter
from datetime import date

import geopandas
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import compute_expected_labels, fill_table, make_square

import dbscan_db
from dbscan_db import InputError

LINE = [0, 10, 20, 30, 200, 210, 220, 500, None]


def count_labels(labeled):
    """Return the counts of a trial, from pairs of a cluster id and a role."""
    sizes, roles = Counter(label for label, _ in labeled if label), Counter(role for _, role in labeled)
    return len(sizes), roles["core"], roles["border"], roles["noise"], max(sizes.values(), default=0)


def get_trial_counts(trial):
    return trial.clusters, trial.core, trial.border, trial.noise, trial.largest


def count_frame_labels(labeled):
    return count_labels([*zip(labeled.cluster_id.fillna(0), labeled.role, strict=True)])


@pytest.mark.parametrize("seed", range(4))
def test_each_setting_meets_the_definition(db, seed):
    rng = random.Random(seed)
    coordinates = [
        (rng.randrange(30), rng.randrange(30)) for _ in range(150)
    ]  # many pairs at exactly eps, and ties
    fill_table(db, [make_square(*point) for point in coordinates] if seed % 2 else [*coordinates, None])
    sweep = dbscan_db.sweep("t", db=db, eps=[3, 0, 1, 2], min_points=[6, 1, 3])
    assert [(trial.eps, trial.min_points) for trial in sweep.trials] == [
        (e, n) for e in "0123" for n in (1, 3, 6)
    ]
    for trial in sweep.trials:
        neighborhood = f"ST_DWithin(a.geom, b.geom, {trial.eps})"
        expected = compute_expected_labels(
            db, neighborhood, "ST_Distance(a.geom, b.geom)", min_points=trial.min_points
        )
        assert get_trial_counts(trial) == count_labels(expected.values())
    assert (sweep.rows, sweep.skipped) == (151 - seed % 2, 1 - seed % 2)


@settings(max_examples=25)
@given(
    st.integers(0, 10**6),
    st.sampled_from([{}, {"no_borders": True}, {"min_cluster_size": 9}, {"weight": "w", "min_weight": 7}]),
    st.sampled_from([{}, {"group_by": "g"}, {"time": "day", "time_eps": "2d"}]),
    st.sampled_from([4326, 32632, 2263]),
)
def test_each_setting_matches_labels(seed, density, neighborhood, crs):
    rng, count = np.random.default_rng(seed), 300
    xy = rng.uniform(0, 0.01 if crs == 4326 else 1000, (count, 2))
    columns = {"w": rng.integers(0, 4, count), "g": rng.integers(0, 2, count)}
    columns["day"] = [date(2024, 1, day) for day in rng.integers(1, 9, count)]
    frame = geopandas.GeoDataFrame(columns, geometry=geopandas.points_from_xy(*xy.T), crs=crs)
    options = density | neighborhood | {"workers": int(rng.integers(1, 4))}
    for trial in dbscan_db.sweep(frame, eps="20m,200ft,0.09km", min_points=[2, 5], **options).trials:
        assert get_trial_counts(trial) == count_frame_labels(
            dbscan_db.labels(frame, eps=trial.eps, min_points=trial.min_points, **options)
        )


def test_multithreaded_sweep_matches_labels():
    points = np.random.default_rng(0).uniform(0, 200, (40_000, 2))
    for trial in dbscan_db.sweep(points, eps=np.linspace(0.9, 1.4, 6), min_points=4, workers=3).trials:
        assert get_trial_counts(trial) == count_frame_labels(
            dbscan_db.labels(points, eps=trial.eps, min_points=4)
        )


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (LINE, {"predicate": "a.id + b.id <> 5"}),
        (["LINESTRING(0 0 0,1 0 0)", "POINT(0 0 15)"], {"three_d": True}),
    ],
)
def test_postgis_only_neighborhoods_match_cluster(conn, shapes, options):
    fill_table(conn, shapes)
    for trial in dbscan_db.sweep("t", db=conn, eps=[10, 20], min_points=[2, 3], **options).trials:
        run = dbscan_db.cluster(
            conn, "t", eps=trial.eps, min_points=trial.min_points, dry_run=True, **options
        )
        assert get_trial_counts(trial)[:4] == (run.clusters, run.core, run.border, run.noise)


def test_query_source_frame_output_and_empty_input(conn):
    fill_table(conn, LINE)
    sweep = dbscan_db.sweep("SELECT geom FROM t WHERE id > 1", db=conn, eps=["10m", "1km"], min_points=3)
    frame = sweep.to_frame()
    assert frame.largest.tolist() == [3, 7]
    assert frame.noise_share.tolist() == [1 / 7, 0]
    assert "<td>1km</td><td>3</td><td>1</td><td>100.0%</td>" in sweep._repr_html_()
    assert get_trial_counts(dbscan_db.sweep("t", db=conn, eps=10, where="false").trials[0]) == (0, 0, 0, 0, 0)


def test_command_prints_sorted_trials_as_json(conn, cli):
    fill_table(conn, LINE)
    process = cli("sweep", "t", "--eps", "10m,200m", "--eps", "5m", "--min-points", "3", "--json")
    trials = json.loads(process.stdout)["trials"]
    assert [trial["eps"] for trial in trials] == ["5m", "10m", "200m"]
    assert trials[1] == {
        "eps": "10m",
        "min_points": 3,
        "clusters": 2,
        "core": 3,
        "border": 4,
        "noise": 1,
        "largest": 4,
    }


def test_the_command_takes_a_file_a_query_and_a_table_with_no_key(conn, cli, tmp_path):
    fill_table(conn, LINE[:-1])
    conn.execute("ALTER TABLE t DROP id")
    (tmp_path / "my rows.csv").write_text("east,north\n" + "".join(f"{x},0\n" for x in LINE[:-1]))
    file = ("my rows.csv", "--x", "east", "--y", "north", "--srid", "32632", "-o", "sweep.html")
    for source in (file, ["t"], ["--query", "SELECT * FROM t"]):
        process = cli("sweep", *source, "--eps", "10m", "--min-points", "3", cwd=tmp_path)
        assert "10m 3 2 37.5% 12.5% 50.0%" in " ".join(process.stdout.split()), process.stderr
    command = html.unescape(re.search("<code>(.*)</code>", (tmp_path / "sweep.html").read_text("utf-8"))[1])
    assert cli(*shlex.split(command)[1:], cwd=tmp_path).stdout.startswith("2 clusters in 8 rows")


@pytest.mark.parametrize(
    ("source", "option", "sql"),
    [
        (["t"], "where", "id::text <> 'secret'"),
        (["t"], "predicate", "a.id::text || b.id <> 'secret'"),
        ([], "query", "SELECT * FROM t WHERE id::text <> 'secret'"),
        (["--query", "SELECT * FROM t AS secret", "--srid", "32632"], "where", "id::text <> 'secret'"),
    ],
)
def test_page_omits_sql_and_database_address(conn, cli, tmp_path, source, option, sql):
    fill_table(conn, LINE[:-1])
    process = cli("sweep", *source, f"--{option}", sql, "--eps", "10m", "-o", "sweep.html", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    page = html.unescape((tmp_path / "sweep.html").read_text("utf-8"))
    assert "secret" not in page and conn.info.dbname not in page and "postgresql:" not in page
    command = re.search("<code>(.*)</code>", page)[1]
    assert f"--{option} '<your {option}>'" in command
    assert cli(*shlex.split(command)[1:], cwd=tmp_path).returncode == 2


def test_page_from_python_omits_query(conn, tmp_path):
    fill_table(conn, LINE[:-1])
    query, where = "SELECT * FROM t AS secret", "id::text <> 'secret'"
    dbscan_db.sweep(query, db=conn, where=where, eps="10m", file=tmp_path / "sweep.html")
    assert "secret" not in (tmp_path / "sweep.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": "50,100m"}, "different kinds of unit"),
        ({"eps": "10m,wide"}, "cannot be 'wide'"),
        ({"eps": []}, "cannot be empty"),
        ({"min_points": "5,0"}, "whole number"),
        ({"min_points": [2.5]}, "whole number"),
        ({"eps": range(1001)}, "up to 1,000 settings"),
        ({"eps": range(101), "file": "map.html"}, "up to 100 settings"),
        ({"file": "map.png"}, "with .html"),
        ({"file": "map.html", "where": "false"}, "no row"),
        ({"method": "hdbscan"}, "give `method` to cluster"),
        ({"max_width": 30}, "give `max_width` to cluster"),
        ({"into": "labels"}, "give `into` to cluster"),
    ],
)
def test_invalid_options_raise_and_write_nothing(db, options, message, tmp_path, monkeypatch):
    fill_table(db, LINE)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        dbscan_db.sweep("t", db=db, **{"eps": 10} | options)
    assert list(tmp_path.iterdir()) == []

"""Options are interpreted as typed or rejected, and names and stored spellings are handled safely."""

import re

import pytest
from oracle import fill_table

import dbscan_db
from dbscan_db import InputError


@pytest.mark.parametrize(
    "time_eps, message",
    [
        ("6M", "months or minutes.*6min"),
        ("1 MS", "months"),
        ("3meters", r"\(ms, s, m, min"),
        ("1m", "whole days"),
    ],
)
def test_ambiguous_time_eps_is_rejected(conn, time_eps, message):
    fill_table(conn, [0], day=("date", ["2024-01-01"]))
    with pytest.raises(InputError, match=message):
        dbscan_db.cluster(conn, "t", eps=1, time="day", time_eps=time_eps)


@pytest.mark.parametrize(
    "option, value", [("--group-by", "a"), ("--eps", "1"), ("--where", "true"), ("--db", "x")]
)
def test_repeated_option_is_rejected(cli, option, value):
    process = cli("cluster", "t", option, value, option, value)
    assert (process.returncode, f"{option} is given 2 times" in process.stderr) == (2, True)


def test_unencodable_name_is_escaped_on_stdout(conn, cli):
    fill_table(conn, [0, 1], table="地点")
    process = cli("cluster", "地点", "--eps", 1, env={"PYTHONIOENCODING": "cp1252"})
    assert (process.returncode, r"\u5730" in process.stdout) == (0, True)


def test_result_html_is_escaped(conn):
    fill_table(conn, [0, 1], table='"<b>"')
    html = dbscan_db.cluster(conn, '"<b>"', eps=1, min_points=2)._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html and "<th>noise</th>" in html


@pytest.mark.parametrize("stored", ["6M", "6meters"])
def test_metadata_with_a_now_rejected_duration_is_readable(conn, stored):
    fill_table(conn, [0, 1, 50, 51], at=("timestamp", ["2024-01-01"] * 4))
    dbscan_db.cluster(conn, "t", eps=1, min_points=2, time="at", time_eps="6min")
    respelled = f"replace(description, '6min', '{stored}')"
    conn.execute(f"UPDATE pg_description SET description = {respelled} WHERE objoid = 't'::regclass")
    assert dbscan_db.quality(conn, "t").clusters == 2


@pytest.mark.parametrize("strategy", ["block", "index"])
def test_warning_about_rows_at_origin_suggests_a_valid_filter(conn, cli, strategy):
    fill_table(conn, [(0, 0)] * 5 + [(8, 47)] * 4, 4326)
    arguments = ["cluster", "t", "--eps", "1m", "--strategy", strategy, "--dry-run"]
    (where,) = re.findall(r'at 0,0.* --where "(.*)"', cli(*arguments).stderr)
    assert "1 cluster in 4 rows" in cli(*arguments, "--where", where).stdout


def test_metadata_with_a_comma_in_group_by_is_readable(conn):
    fill_table(conn, [0, 1, 0, 1], **{'"a,b"': ("int", [1, 1, 2, 2])})
    dbscan_db.cluster(conn, "t", eps=1, min_points=2, group_by=["a,b"])
    as_text = """replace(description, '["a,b"]', '"a,b"')"""
    conn.execute(f"UPDATE pg_description SET description = {as_text} WHERE objoid = 't'::regclass")
    assert dbscan_db.quality(conn, "t").clusters == 2

"""Saved jobs that find hot spots."""

import json

import pytest

from dbscan_db import InputError, hotspots, jobs

MONTHLY = {"hotspots": True, "eps": "5m", "min_points": 3, "time": "at", "period": "month", "into": "spots"}


def insert_calls(conn, x, month=1):
    conn.execute(f"""INSERT INTO calls (at, geom)
        SELECT timestamptz '2023-{month}-01 00:00Z' + n * interval '9 days', ST_Point({x} + n % 2, n / 2, 32632)
        FROM generate_series(0, 3) n""")


def read_entries(conn, columns="hotspot_id, size"):
    return conn.execute(f"SELECT {columns} FROM spots ORDER BY hotspot_id, period").fetchall()


@pytest.fixture(autouse=True)
def calls(conn):
    conn.execute("CREATE TABLE calls (id serial PRIMARY KEY, at timestamptz, geom geometry(Point, 32632))")
    insert_calls(conn, 0)
    insert_calls(conn, 100)


def test_commands_add_run_edit_and_remove_a_job(conn, url, cli):
    options = ["--eps", "5m", "--min-points", 3, "--time", "at", "--period", "month", "--into", "spots"]
    process = cli("job", "add", "j", "calls", "--hotspots", *options, "--every", "1h")
    assert process.stdout == "Added j: public.spots, every 1h\n", process.stderr
    assert "2 hot spots in 8 rows of public.calls" in cli("job", "run", "j").stdout
    process = cli("job", "edit", "j", "--aggregate", "first_id=min(id)", "--change", "share", "--json")
    assert json.loads(process.stdout)["options"]["change"] == "share"
    assert jobs.run(url, "j").run == 2
    assert read_entries(conn, "hotspot_id, first_id") == [(1, 1), (2, 5)]
    run = jobs.history(url, "j")[0]
    assert (run.outcome, run.strategy, run.rows, run.clusters) == ("succeeded", "hotspots", 8, 2)
    assert "hotspots" in cli("job", "history", "j").stdout

    with pytest.raises(InputError, match="is the output of the job j"):
        hotspots(url, "calls", eps="5m", into="spots")
    jobs.remove(url, "j")
    options = {name: value for name, value in MONTHLY.items() if name != "hotspots"}
    assert hotspots(url, "calls", aggregate="first_id=min(id)", **options).hot_spots == 2


def test_worker_serves_run_and_wait_and_records_a_failure(conn, url, workers):
    conn.execute("CREATE TABLE city AS SELECT ST_MakeEnvelope(-500, -500, 500, 500, 32632) AS geom")
    job = jobs.add(url, "j", "calls", baseline="city", simulations=19, **MONTHLY)
    assert job.options["baseline"] == "public.city"
    with workers(url):
        conn.execute("CALL dbscan_db.run_and_wait('j', worker_timeout => '2 min')")
    assert read_entries(conn, "size, p_value") == [(4, 0.05), (4, 0.05)]
    conn.execute("DROP TABLE city; SELECT dbscan_db.request_run('j')")
    assert jobs.worker(url, once=True) == {"succeeded": 0, "failed": 1}
    assert "city" in jobs.check(url)["j"]
    assert len(read_entries(conn)) == 2


def test_replaced_comment_and_second_geometry_column_do_not_affect_a_job(conn, url):
    jobs.add(url, "j", "calls", **MONTHLY)
    jobs.run(url, "j")
    conn.execute("DELETE FROM calls WHERE id > 4")
    jobs.run(url, "j")
    conn.execute("COMMENT ON TABLE spots IS 'Hot spots'; ALTER TABLE calls ADD entrance geometry")
    insert_calls(conn, 200)
    jobs.run(url, "j")
    assert read_entries(conn) == [(1, 4), (3, 4)]
    assert conn.execute("SELECT obj_description('spots'::regclass)").fetchone()[0].startswith("Hot spots\n")


def test_timezone_applies_to_the_periods_and_to_cron(conn, url):
    zone = "America/Chicago"
    job = jobs.add(url, "j", "calls", timezone=zone, **MONTHLY)
    assert (job.timezone, job.options["timezone"]) == (None, zone)
    conn.execute("DELETE FROM calls WHERE id > 4")
    jobs.run(url, "j")
    assert read_entries(conn, "period::text, size") == [("2023-01-01", 3)]
    job = jobs.edit(url, "j", cron="30 2 * * *")
    assert (job.timezone, job.options["timezone"]) == (zone, zone)
    job = jobs.edit(url, "j", every="1h")
    assert (job.timezone, job.options["timezone"]) == (None, zone)
    assert "timezone" not in jobs.edit(url, "j", time=None, period=None, overwrite=True).options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"incremental": True}, "drop `incremental`"),
        ({"into": None}, "add `into"),
        ({"dry_run": True}, "hotspots --dry-run"),
        ({"method": "hdbscan"}, "does not take `method`"),
        ({"hotspots": False}, "`period` is an option of hot spots"),
        ({"baseline": "maps/city.gpkg"}, "`baseline` cannot be a file"),
        ({"controls": "SELECT * FROM calls"}, "`controls` cannot be a query"),
        ({"baseline": "missing"}, "missing"),
    ],
)
def test_invalid_definition_is_not_saved(url, options, message):
    with pytest.raises(InputError, match=message):
        jobs.add(url, "j", "calls", **MONTHLY | options)
    assert not jobs.list(url)

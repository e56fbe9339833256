"""Tests of defining, running and checking jobs, and of the privileges that this needs."""

import json
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from live import NEAR as PAIRS
from live import fetch_value, wait_until
from oracle import fill_table, make_square, read_column
from psycopg.conninfo import make_conninfo

import dbscan_db
from dbscan_db import BusyError, Error, InputError, jobs
from dbscan_db.jobs import runner, store
from dbscan_db.jobs.store import Schedule
from dbscan_db.postgis.connect.database import open_session
from dbscan_db.postgis.read.readers import ReaderPool


@pytest.fixture
def table(conn):
    fill_table(conn, [0, 1, 2, 4, 5, 6, 50, 51])


def test_cli_manages_job_lifecycle(conn, cli, table):
    def run_job_command(*arguments):
        process = cli("job", *arguments)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout) if "--json" in arguments else process.stdout

    assert "every 15m" in run_job_command(
        "add", "j", "t", "--eps", 1, "--min-points", 2, "--every", "15m", "--where", "id < 8"
    )
    result = run_job_command("run", "j", "--json")
    assert (result["rows"], result["clusters"], result["written"], result["run"]) == (7, 2, 6, 1)
    edited = run_job_command("edit", "j", "--eps", 2, "--unset", "where", "--cron", "0 3 * * *", "--json")
    assert (edited["options"], edited["every"]) == ({"eps": "2", "min_points": 2}, None)
    assert "1 born, 1 merged" in run_job_command("run", "j")
    assert "succeeded" in run_job_command("history", "j")
    assert [run["merged"] for run in run_job_command("history", "j", "--json")] == [{"1": [2]}, {}]
    run_job_command("pause", "j")
    assert "paused" in run_job_command("list")
    assert run_job_command("resume", "j", "--json")["next_run_at"]
    assert run_job_command("check", "--json") == {"ok": True, "problems": {}}
    conn.execute("DROP TABLE t")
    assert (cli("job", "run", "j").returncode, cli("job", "check").returncode) == (2, 1)
    run_job_command("remove", "j")
    assert run_job_command("list", "--json") == []


@pytest.mark.parametrize("arguments", [("job", "list"), ("worker",)])
def test_jobs_never_fall_back_to_the_embedded_server(cli, data_directory, arguments):
    process = cli(*arguments, env={"DBSCAN_DB_URL": ""})
    assert (process.returncode, list(data_directory.iterdir())) == (2, [])
    assert "No database was named" in process.stderr


def test_history_is_queryable_in_sql(conn, table):
    jobs.add(conn, "j", "t", **PAIRS)
    jobs.run(conn, "j")
    conn.execute("INSERT INTO t VALUES (9, 'SRID=32632;POINT(3 0)'); UPDATE t SET geom = NULL WHERE id = 8")
    jobs.run(conn, "j")
    runs = conn.execute(
        "SELECT number, cause, outcome, rows, clusters, skipped, born, merged, gone, options, "
        "seconds > 0 AND finished_at > started_at AND timings ? 'write' FROM dbscan_db.runs ORDER BY 1"
    )
    options = {"eps": "1", "min_points": 2}
    assert runs.fetchall() == [
        (1, "manual", "succeeded", 8, 3, 0, [1, 2, 3], {}, [], options, True),
        (2, "manual", "succeeded", 9, 1, 1, [], {"1": [2]}, [3], options, True),
    ]


def test_history_is_pruned(conn, table, monkeypatch):
    monkeypatch.setattr(runner, "MAX_RUNS_PER_JOB", 2)
    jobs.add(conn, "j", "t", **PAIRS)
    for _ in range(4):
        jobs.run(conn, "j")
    assert [run.number for run in jobs.history(conn, "j")] == [4, 3]


def test_editing_keeps_ids(conn, table):
    jobs.add(conn, "j", "t", where="id > 3", **PAIRS)
    jobs.run(conn, "j")
    jobs.edit(conn, "j", where=None, eps=1.5)
    jobs.run(conn, "j")
    assert read_column(conn) == [3, 3, 3, 1, 1, 1, 2, 2]


def test_job_output_is_reserved_until_removal(conn, table):
    jobs.add(conn, "j", "t", **PAIRS)
    with pytest.raises(InputError, match="output of the job j"):
        jobs.add(conn, "k", "t", eps=2)
    jobs.run(conn, "j")
    with pytest.raises(InputError, match="output of the job j"):
        dbscan_db.cluster(conn, "t", eps=2)
    jobs.remove(conn, "j")
    assert dbscan_db.cluster(conn, "t", **PAIRS).written == 0


def test_overwrite_applies_only_to_the_first_run(conn):
    fill_table(conn, [0, 1], old=("int", [7, 7]), other=("int", [8, 8]))
    with pytest.raises(InputError, match="`overwrite"):
        jobs.add(conn, "j", "t", column="old", **PAIRS)
    jobs.add(conn, "j", "t", column="old", overwrite=True, **PAIRS)
    with pytest.raises(InputError, match="`overwrite"):
        jobs.edit(conn, "j", column="other")
    jobs.run(conn, "j")
    assert "overwrite" not in jobs.list(conn)[0].options


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("", {}, "cannot be named"),
        ("taken", {}, "already"),
        ("j", {"eps": None}, "No neighborhood"),
        ("j", {"where": "nope > 1"}, "`where` is not valid"),
        ("j", {"dry_run": True}, "--dry-run"),
        ("j", {"every": "0s"}, "under a second"),
        ("j", {"every": "often"}, "`every` cannot be"),
        ("j", {"every": "1h", "cron": "* * * * *"}, "two schedules"),
        ("j", {"cron": "61 * * * *"}, "bad minute"),
        ("j", {"cron": "0 0 31 2 *"}, "`cron` cannot be"),
        ("j", {"cron": "* * * * *", "timezone": "Mars/Olympus"}, "`timezone` cannot be"),
    ],
)
def test_add_rejects_invalid_definition(conn, table, name, options, message):
    jobs.add(conn, "taken", "t", eps=1, into="labels")
    with pytest.raises(InputError, match=message):
        jobs.add(conn, name, "t", **{"eps": 1} | options)
    assert [job.name for job in jobs.list(conn)] == ["taken"]


def test_add_rejects_method_unsupported_for_the_geometry(conn):
    fill_table(conn, [make_square(0, 0), make_square(5, 5)])
    with pytest.raises(InputError, match="hdbscan"):
        jobs.add(conn, "j", "t", method="hdbscan")
    assert jobs.list(conn) == []


def test_schedule_computes_next_run_time():
    noon = datetime(2024, 3, 30, 12, tzinfo=UTC)
    assert Schedule(every="15m").compute_next_run(noon, noon + timedelta(minutes=50)) == noon + timedelta(
        hours=1
    )
    assert Schedule(cron="0 9 * * *").compute_first_run(noon) == noon + timedelta(hours=21)
    # Daylight saving time begins that night.
    assert Schedule(cron="0 9 * * *", timezone="Europe/Paris").compute_first_run(noon) == noon + timedelta(
        hours=19
    )
    assert Schedule().compute_first_run(noon) is None


def test_the_next_run_is_in_the_future_in_the_hour_that_repeats():
    for cron in ("30 2 * * *", "*/20 * * * *"):
        for minutes in range(0, 180, 5):
            now = datetime(2027, 10, 31, tzinfo=UTC) + timedelta(minutes=minutes)
            assert Schedule(cron=cron, timezone="Europe/Paris").compute_first_run(now).astimezone(UTC) > now


def test_replace_makes_a_deploy_repeatable(conn, cli, table):
    jobs.add(conn, "j", "t", replace=True, where="id > 3", incremental=True, every="1h", **PAIRS)
    jobs.run(conn, "j")
    before = jobs.list(conn)
    jobs.add(conn, "j", "t", replace=True, where="id > 3", incremental=True, every="1h", **PAIRS)
    assert (jobs.list(conn), jobs.run(conn, "j").strategy) == (before, "incremental")

    assert cli("job", "add", "j", "t", "--eps", 1, "--min-points", 2, "--replace").returncode == 0
    (job,) = jobs.list(conn)
    assert (job.options, job.every, job.incremental) == ({"eps": "1", "min_points": 2}, None, False)
    assert (jobs.run(conn, "j").run, read_column(conn)) == (3, [3, 3, 3, 1, 1, 1, 2, 2])
    assert not conn.execute("SELECT FROM pg_trigger WHERE tgname LIKE 'dbscan%'").fetchall()
    fill_table(conn, [0, 1], table="other")
    assert jobs.add(conn, "j", "other", replace=True, **PAIRS).source == "public.other"


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize(
    "where, other_settings",
    [
        ("seen >= '2024-01-02'", "TimeZone=America/New_York"),
        ("seen::date >= '2024-01-02'", "TimeZone=America/New_York"),
        ("seen >= '01/02/2024 00:00+00'", "DateStyle=ISO,DMY"),
        ("kept(id)", "search_path=theirs,public"),
    ],
)
def test_job_uses_its_stored_settings_on_any_connection(conn, url, where, other_settings, incremental):
    """Under `other_settings`, row 4 would fail the filter and split the line."""
    seen = ["2024-03-01"] * 3 + ["2024-01-02 02:00+00"] + ["2024-03-01"] * 3
    fill_table(conn, range(7), seen=("timestamptz", seen))
    conn.execute(
        "SET TimeZone = UTC; SET DateStyle = ISO, MDY; CREATE FUNCTION kept(int) RETURNS bool RETURN true; "
        "CREATE SCHEMA theirs; CREATE FUNCTION theirs.kept(int) RETURNS bool RETURN $1 <> 4"
    )
    jobs.add(conn, "j", "t", where=where, incremental=incremental, **PAIRS)
    other = make_conninfo(url, options=f"-c{other_settings}")
    jobs.edit(other, "j", every="1h")
    jobs.run(other, "j")
    conn.execute("UPDATE t SET geom = ST_Point(3, 0, 32632), seen = seen + '1s' WHERE id = 4")
    assert (jobs.run(other, "j").written, read_column(conn)) == (0, [1] * 7)
    jobs.edit(other, "j", where=where)
    jobs.run(conn, "j")
    assert read_column(conn) == [1, 1, 1, None, 2, 2, 2]


def test_job_settings_reach_worker_sessions_but_not_the_caller(conn, url, table):
    conn.execute("SET TimeZone = 'Asia/Tokyo'")
    jobs.add(conn, "j", "t", **PAIRS)
    conn.execute("SET TimeZone = 'Europe/Paris'")
    jobs.run(conn, "j")
    assert fetch_value(conn, "SHOW TimeZone") == "Europe/Paris"
    with open_session(url) as session:
        store.apply_job_settings(session, jobs.list(conn)[0].settings)
        session.commit(repeatable=True)
        (readers := ReaderPool(session)).open_connections(1, session.connection_factory, [])
        try:
            assert (
                wait_until(lambda: session.worker_sessions)[0].fetch_one("SHOW TimeZone")[0] == "Asia/Tokyo"
            )
        finally:
            readers.close_connections()


def test_a_timeout_bounds_a_run_and_is_recorded(conn, table):
    jobs.add(conn, "j", "t", where="pg_sleep(30) IS NOT NULL", timeout="300ms", features="id", **PAIRS)
    with pytest.raises(Error, match="`timeout`"):
        jobs.run(conn, "j")
    assert jobs.history(conn, "j")[0].outcome == "failed"
    assert "--timeout" in jobs.check(conn)["j"]
    jobs.edit(conn, "j", where=None, timeout=None)
    jobs.run(conn, "j")
    assert jobs.check(conn) == {}


def test_check_finds_overdue_jobs(conn, table):
    jobs.add(conn, "timed", "t", every="1h", **PAIRS)
    jobs.add(conn, "asked", "t", into="labels", **PAIRS)
    conn.execute("SELECT dbscan_db.request_run('asked')")
    assert jobs.check(conn) == {}
    assert {problem.split(":")[0] for problem in jobs.check(conn, grace="0s").values()} == {"overdue"}
    jobs.pause(conn, "timed")
    assert list(jobs.check(conn, grace="0s")) == ["asked"]
    jobs.run(conn, "asked")
    assert jobs.check(conn, grace="0s") == {}


def test_a_running_job_is_busy(conn, url, table):
    jobs.add(conn, "j", "t", **PAIRS)
    with open_session(url) as session:
        store.acquire_job(session, "j")
        for call in (jobs.run, jobs.edit, jobs.remove):
            with pytest.raises(BusyError):
                call(conn, "j")
    assert jobs.history(conn, "j") == []


def test_a_job_is_added_but_not_run_in_the_callers_transaction(conn, url, table):
    with closing(psycopg.connect(url)) as caller:
        caller.execute("SELECT")
        jobs.add(caller, "j", "t", **PAIRS)
        with pytest.raises(InputError, match="outside a transaction"):
            jobs.run(caller, "j")
        caller.rollback()
    assert jobs.list(conn) == []


def test_a_job_does_not_depend_on_the_search_path(conn, url):
    conn.execute('CREATE SCHEMA "My: 100%"; SET search_path = "My: 100%", public')
    fill_table(conn, [0, 1])
    jobs.add(conn, "j", "t", into='"La ""b"', summary="Sums", incremental=True, **PAIRS)
    jobs.run(url, "j")
    conn.execute("DELETE FROM t WHERE id = 2")
    assert jobs.run(url, "j").strategy == "incremental"
    assert read_column(conn, "role", '"La ""b"') == ["noise"]


def test_only_the_owner_defines_jobs_and_request_run_is_granted_alone(conn, table, as_new_role):
    jobs.add(conn, "j", "t", **PAIRS)
    role, other = as_new_role()
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        other.execute("SELECT dbscan_db.request_run('j')")
    conn.execute(f"GRANT EXECUTE ON FUNCTION dbscan_db.request_run TO {role}")
    assert other.execute("SELECT dbscan_db.request_run('j')").fetchone() == (True,)
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        other.execute("TABLE dbscan_db.jobs")

    conn.execute(f"GRANT ALL ON ALL TABLES IN SCHEMA dbscan_db, public TO {role}")
    assert jobs.list(other)[0].requested_at
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="only the owner"):
        other.execute("UPDATE dbscan_db.jobs SET source = 'other'")
    for call in (jobs.run, jobs.pause, jobs.remove, lambda db, _: jobs.add(db, "k", "t", eps=1)):
        with pytest.raises(InputError, match="connect as that role"):
            call(other, "j")


@pytest.mark.parametrize("granted", ["", "GRANT SELECT ON dbscan_db.alembic_version, dbscan_db.jobs TO {}"])
def test_read_error_names_the_required_grant(conn, table, as_new_role, granted):
    role, monitor = as_new_role()
    conn.execute("CREATE SCHEMA dbscan_db")
    jobs.add(conn, "j", "t", **PAIRS)
    conn.execute(granted.format(role))
    calls = (jobs.list, jobs.check, lambda db: jobs.history(db, "j"))
    for call in calls:
        with pytest.raises(InputError, match="may not read the jobs") as raised:
            call(monitor)
    conn.execute(str(raised.value).partition("run: ")[2])
    assert [len(call(monitor)) for call in calls] == [1, 0, 0]


def test_more_privileged_role_cannot_run_jobs(conn, table, as_new_role):
    role, owner = as_new_role()
    conn.execute(f"CREATE SCHEMA dbscan_db AUTHORIZATION {role}; ALTER TABLE t ADD cluster_id int8")
    conn.execute(f"GRANT SELECT, UPDATE ON t TO {role}")
    jobs.upgrade(conn)
    jobs.add(owner, "j", "t", incremental=True, **PAIRS)
    for call in (lambda: jobs.run(conn, "j"), lambda: jobs.worker(conn, once=True)):
        with pytest.raises(InputError, match=f"belong to {role}"):
            call()
    # It does not own the table, so it can neither comment on the column nor add triggers.
    first, second = jobs.run(owner, "j"), jobs.run(owner, "j")
    assert (first.written, second.written) == (8, 0)
    assert "belongs to another role" in second.why_full


def test_a_run_imports_neither_sqlalchemy_nor_alembic(conn, url, table):
    jobs.add(conn, "j", "t", incremental=True, **PAIRS)
    jobs.run(conn, "j")
    script = (
        "import sys; from dbscan_db import jobs; print(jobs.run(sys.argv[1], 'j').strategy, *sys.modules)"
    )
    strategy, *modules = subprocess.check_output([sys.executable, "-c", script, url], text=True).split()
    assert strategy == "incremental"
    assert not {"sqlalchemy", "alembic"} & set(modules)

"""Add the settings that a job runs under, and the procedure run_and_wait."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0002"
down_revision = "0001"

# A procedure that commits cannot be SECURITY DEFINER, so this function does all that needs the owner's privileges.
# Anyone may call it, and it serves only those who may call the procedure: that way one GRANT is enough.
FOLLOW_REQUEST = """
CREATE FUNCTION dbscan_db.follow_request(
    name text, INOUT request int8, INOUT run int8, OUT succeeded boolean, OUT last_activity timestamptz)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    caller text := coalesce(nullif(current_setting('role'), 'none'), session_user);
    seen record;
BEGIN
    IF NOT has_function_privilege(caller, 'dbscan_db.run_and_wait(text, interval, interval)', 'EXECUTE') THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for procedure run_and_wait';
    END IF;
    IF request IS NULL THEN
        IF NOT dbscan_db.request_run(name) THEN
            RAISE object_not_in_prerequisite_state USING MESSAGE = format('the dbscan_db job %L is paused', name),
                HINT = 'Resume it with dbscan-db job resume.';
        END IF;
        request := txid_current();
        SELECT coalesce(max(r.number), 0) + 1 INTO run FROM dbscan_db.runs r WHERE r.job = name;
    END IF;

    -- One statement, so one snapshot. A run deletes the requests that it answers as it starts.
    SELECT EXISTS (SELECT FROM dbscan_db.requests q WHERE q.job_id = j.id AND q.xid = request) AS waiting,
        (SELECT coalesce(max(l.number), 0) FROM dbscan_db.runs l WHERE l.job = j.name) AS latest, r.outcome, r.error
    INTO seen
    FROM dbscan_db.jobs j LEFT JOIN dbscan_db.runs r ON r.job = j.name AND r.number = run
    WHERE j.name = follow_request.name;
    IF seen.waiting THEN
        run := seen.latest + 1;
    ELSIF seen.outcome IS NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('the dbscan_db job %L was paused or removed before it ran', name);
    ELSIF request <> 0 THEN
        -- Of several runs that began between two looks, only the last is sure to have followed the request.
        run := seen.latest;
        request := 0;
    ELSIF seen.outcome IN ('failed', 'interrupted') THEN
        RAISE USING MESSAGE = format('run %s of the dbscan_db job %L did not succeed: %s', run, name, seen.error);
    ELSIF seen.outcome = 'succeeded' THEN
        succeeded := true;
    END IF;

    -- An idle worker takes a request within a second, and a busy one holds the lock of the job that it runs.
    SELECT max(CASE WHEN r.outcome = 'running' AND EXISTS (
            SELECT FROM pg_locks l WHERE l.locktype = 'advisory' AND l.pid = r.pid
                AND l.classid::int8 << 32 | l.objid::int8 = hashtextextended('dbscan_db job ' || j.name, 0))
        THEN clock_timestamp() ELSE r.finished_at END)
    INTO last_activity
    FROM dbscan_db.jobs j, LATERAL (SELECT * FROM dbscan_db.runs WHERE job = j.name ORDER BY number DESC LIMIT 1) r
    WHERE r.cause <> 'manual' OR j.name = follow_request.name;
END $$
"""

RUN_AND_WAIT = """
CREATE PROCEDURE dbscan_db.run_and_wait(
    name text, timeout interval DEFAULT '1 hour', worker_timeout interval DEFAULT '15 seconds')
LANGUAGE plpgsql AS $$
DECLARE
    began timestamptz := clock_timestamp();
    active timestamptz := began;
    request int8;
    run int8;
    succeeded boolean;
    last_activity timestamptz;
BEGIN
    LOOP
        SELECT * INTO request, run, succeeded, last_activity FROM dbscan_db.follow_request(name, request, run);
        COMMIT;  -- shows the request to workers, and holds back no vacuum while waiting
        EXIT WHEN succeeded;
        active := greatest(active, last_activity);
        IF clock_timestamp() > active + worker_timeout THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = format('no worker is running the dbscan_db job %L', name),
                HINT = 'Start one with dbscan-db worker, or raise worker_timeout if cron starts it. The job will run then.';
        ELSIF clock_timestamp() > began + timeout THEN
            RAISE query_canceled USING
                MESSAGE = format('the dbscan_db job %L did not finish within %s', name, timeout),
                HINT = 'Only the waiting has stopped; see dbscan_db.runs for the outcome, or raise timeout.';
        END IF;
        PERFORM pg_sleep(0.1);
    END LOOP;
END $$
"""


def _build_unit_rewrite(duration: str) -> str:
    """Build SQL that rewrites the units of `duration` that are now invalid.

    Version 0.1 read 15M and 15meters as minutes, and 15MS as milliseconds.
    """
    minutes = f"regexp_replace({duration}, '([0-9. ])(M|[Mm][Ee][Tt][EeRr]+[Ss]?) *$', '\\1min')"
    return f"regexp_replace({minutes}, 'MS *$', 'ms')"


def upgrade() -> None:
    """Rewrite options whose syntax changed, and add jobs.settings and the routines."""
    op.execute(f"UPDATE dbscan_db.jobs SET every = {_build_unit_rewrite('every')}")
    for option in ("time_eps", "timeout"):
        value = _build_unit_rewrite(f"options ->> '{option}'")
        op.execute(
            f"UPDATE dbscan_db.jobs SET options = options || jsonb_build_object('{option}', {value}) "
            f"WHERE options ? '{option}'"
        )
    # One name with a comma would now be read as several.
    op.execute(
        "UPDATE dbscan_db.jobs SET options = jsonb_set(options, '{group_by}', jsonb_build_array(options -> 'group_by')) "
        "WHERE strpos(options ->> 'group_by', ',') > 0"
    )
    op.add_column("jobs", sa.Column("settings", JSONB), schema="dbscan_db")
    op.execute(RUN_AND_WAIT)
    op.execute(FOLLOW_REQUEST)
    op.execute("REVOKE ALL ON PROCEDURE dbscan_db.run_and_wait FROM PUBLIC")
    op.execute("GRANT EXECUTE ON FUNCTION dbscan_db.follow_request TO PUBLIC")
    op.execute(
        "COMMENT ON PROCEDURE dbscan_db.run_and_wait IS "
        "'Asks a worker to run a job, waits, and raises its error. It commits, so call it outside a transaction block.'"
    )


def downgrade() -> None:
    """Drop the routines and jobs.settings."""
    op.execute("DROP ROUTINE dbscan_db.run_and_wait, dbscan_db.follow_request")
    op.drop_column("jobs", "settings", schema="dbscan_db")

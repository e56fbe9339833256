"""Create the tables for jobs, runs, requests and incremental baselines."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import ARRAY, JSONB, TIMESTAMP

revision = "0001"
down_revision = None

SCHEMA = "dbscan_db"
TIMESTAMPTZ = TIMESTAMP(timezone=True)

# Default privileges and pg_write_all_data can grant INSERT, so a trigger enforces ownership.
OWNER_GUARD = """
CREATE FUNCTION dbscan_db.only_the_owner() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT pg_has_role((SELECT nspowner FROM pg_namespace WHERE nspname = 'dbscan_db'), 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = 'only the owner of the schema dbscan_db may define jobs';
    END IF;
    RETURN NULL;
END $$
"""

# It only inserts, so that a trigger on a busy table can call it without making writers wait for each other.
REQUEST_RUN = """
CREATE FUNCTION dbscan_db.request_run(name text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    job record;
BEGIN
    SELECT j.id, j.paused INTO job FROM dbscan_db.jobs j WHERE j.name = request_run.name;
    IF NOT FOUND THEN
        RAISE undefined_object USING MESSAGE = format('there is no dbscan_db job %L', name);
    END IF;
    IF NOT job.paused THEN
        INSERT INTO dbscan_db.requests (job_id, xid) VALUES (job.id, txid_current()) ON CONFLICT DO NOTHING;
    END IF;
    RETURN NOT job.paused;
END $$
"""


def upgrade() -> None:
    """Create the tables, the ownership trigger and request_run."""
    op.create_table(
        "jobs",
        sa.Column("id", sa.Integer, sa.Identity(), primary_key=True),
        sa.Column("name", sa.Text, nullable=False, unique=True),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("output", sa.Text, nullable=False, unique=True),
        sa.Column("options", JSONB, nullable=False),
        sa.Column("every", sa.Text),
        sa.Column("cron", sa.Text),
        sa.Column("timezone", sa.Text),
        sa.Column("incremental", sa.Boolean, nullable=False),
        sa.Column("paused", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("next_run_at", TIMESTAMPTZ),
        schema=SCHEMA,
    )
    op.create_table(
        "runs",
        sa.Column("job", sa.Text, sa.ForeignKey("dbscan_db.jobs.name", ondelete="CASCADE"), primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("cause", sa.Text, nullable=False),
        sa.Column("options", JSONB, nullable=False),
        sa.Column("pid", sa.Integer, nullable=False),
        sa.Column("started_at", TIMESTAMPTZ, nullable=False),
        sa.Column("finished_at", TIMESTAMPTZ),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("strategy", sa.Text),
        sa.Column("why_full", sa.Text),
        *(
            sa.Column(name, sa.BigInteger)
            for name in ("rows", "clusters", "core", "border", "noise", "skipped", "written")
        ),
        sa.Column("seconds", sa.Double),
        sa.Column("timings", JSONB),
        sa.Column("born", ARRAY(sa.BigInteger)),
        sa.Column("merged", JSONB),
        sa.Column("split", JSONB),
        sa.Column("gone", ARRAY(sa.BigInteger)),
        schema=SCHEMA,
    )
    op.create_table(
        "requests",
        sa.Column("job_id", sa.Integer, primary_key=True),
        sa.Column("xid", sa.BigInteger, primary_key=True),
        sa.Column("requested_at", TIMESTAMPTZ, nullable=False, server_default=sa.func.now()),
        schema=SCHEMA,
    )
    op.create_table(
        "baselines",
        sa.Column(
            "job_id", sa.Integer, sa.ForeignKey("dbscan_db.jobs.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("made_at", TIMESTAMPTZ, nullable=False),
        sa.Column("facts", JSONB, nullable=False),
        sa.Column("roles", ARRAY(sa.BigInteger), nullable=False),
        sa.Column("clusters", sa.BigInteger, nullable=False),
        sa.Column("distance", sa.Text, nullable=False),
        schema=SCHEMA,
    )
    op.execute(OWNER_GUARD)
    op.execute(
        "CREATE TRIGGER only_the_owner BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON dbscan_db.jobs "
        "EXECUTE FUNCTION dbscan_db.only_the_owner()"
    )
    op.execute(REQUEST_RUN)
    op.execute("REVOKE ALL ON FUNCTION dbscan_db.request_run(text), dbscan_db.only_the_owner() FROM PUBLIC")


def downgrade() -> None:
    """Drop everything that `upgrade` creates."""
    op.execute("DROP FUNCTION dbscan_db.request_run(text)")
    for table in ("baselines", "requests", "runs", "jobs"):
        op.drop_table(table, schema=SCHEMA)
    op.execute("DROP FUNCTION dbscan_db.only_the_owner()")

"""Add a job's geometry column and a copy of its outputs' metadata."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0003"
down_revision = "0002"

COPY_GEOMETRY_COLUMNS = """
UPDATE dbscan_db.jobs j SET geom = (
    SELECT min(a.attname::text)
    FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
    JOIN pg_class c ON c.oid = a.attrelid JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE j.source IN (format('%I.%I', n.nspname, c.relname), n.nspname || '.' || c.relname)
        AND t.typname IN ('geometry', 'geography')
    HAVING count(*) = 1)
"""

COPY_METADATA = """
UPDATE dbscan_db.jobs j SET outputs = (
    SELECT jsonb_agg(jsonb_build_object(
        'schema', n.nspname, 'table', c.relname, 'column', a.attname,
        'table_oid', c.oid, 'column_number', a.attnum, 'jobs_oid', j.tableoid,
        'metadata', line, 'comment_metadata', line))
    FROM pg_description d
    JOIN pg_class c ON c.oid = d.objoid AND d.classoid = 'pg_class'::regclass AND c.relkind IN ('r', 'p')
    JOIN pg_namespace n ON n.oid = c.relnamespace
    LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = d.objsubid,
    substring(d.description FROM '(?n)^dbscan_db: .*$') line
    WHERE strpos(line, '"job": ' || to_json(j.name)) > 0)
"""


def upgrade() -> None:
    """Add jobs.geom and jobs.outputs, and fill them from the catalog."""
    op.add_column("jobs", sa.Column("geom", sa.Text), schema="dbscan_db")
    op.add_column("jobs", sa.Column("outputs", JSONB), schema="dbscan_db")
    op.execute(COPY_GEOMETRY_COLUMNS)
    op.execute(COPY_METADATA)


def downgrade() -> None:
    """Drop jobs.geom and jobs.outputs."""
    op.drop_column("jobs", "outputs", schema="dbscan_db")
    op.drop_column("jobs", "geom", schema="dbscan_db")

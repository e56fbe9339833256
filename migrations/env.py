"""Alembic's offline environment. It renders SQL, which dbscan_db.jobs.schema runs in its own transaction."""

from alembic import context

context.configure(
    dialect_name="postgresql",
    dialect_opts={"paramstyle": "named"},
    literal_binds=True,
    transactional_ddl=False,
    version_table_schema="dbscan_db",
)
context.run_migrations()

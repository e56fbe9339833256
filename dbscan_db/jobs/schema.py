"""The dbscan_db schema: its creation, migrations and access checks."""

import io
import re
from importlib.resources import files
from typing import Any, Literal

import psycopg
lazy from alembic import command
lazy from alembic.config import Config

from dbscan_db.errors import InputError
from dbscan_db.postgis.connect.database import Database, open_session
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.names import format_identifier
from dbscan_db.postgis.statements import load_statement
from dbscan_db.postgis.write.locks import TABLE_LOCK_TIMEOUT, build_publication_error

HEAD = "0003"
"""The newest migration. It is a constant so that a run need not import Alembic."""
_READ_TABLES = ("alembic_version", "jobs", "runs", "requests")

Access = Literal["read", "manage", "run"]
""""manage" needs the owner's privileges. A job contains SQL, so "run" needs those and no others."""


def upgrade(db: Database) -> str:
    """Create the dbscan_db schema, or migrate it to the current version.

    Parameters
    ----------
    db : str, connection or engine
        The database, as for `dbscan_db.cluster`.

    Returns
    -------
    str
        The schema's version.

    Raises
    ------
    InputError
        If the role lacks the privileges, or the schema is newer than this package.

    Examples
    --------
    >>> version = dbscan_db.jobs.upgrade(url)
    """
    with open_session(db) as session:
        ensure_current(session, "read", create=True)
    return HEAD


def ensure_current(session: Session, access: Access, *, create: bool = False) -> bool:
    """Migrate the schema if it is outdated, check that this role has `access`, and return whether it exists.

    With `create`, a missing schema is created.
    """
    version = _fetch_version(session, access)
    if version == HEAD or (version is None and not create):
        return version == HEAD
    session.execute(load_statement("jobs.lock_schema"))
    if (version := _fetch_version(session, access)) != HEAD:
        schema_info = _fetch_schema_info(session) or _create_schema(session)
        if version and not schema_info.manages:
            raise InputError(
                f"The schema dbscan_db is at version {version}, and this program needs {HEAD}; "
                f"have {schema_info.owner} run dbscan-db db upgrade."
            )
        _require_access(schema_info, "run" if access == "run" else "manage")
        # As the owner, so that a superuser's upgrade leaves no table that the owner cannot use.
        with session.override_settings(role=schema_info.owner):
            _apply_migrations(
                session, _render_migrations("upgrade", f"{version}:head" if version else "head")
            )
    session.commit()
    return True


def drop_schema(session: Session) -> None:
    """Drop the migrations' objects, and the schema too unless it contains other objects."""
    session.execute(load_statement("jobs.lock_schema"))
    try:
        with session.override_settings(lock_timeout=TABLE_LOCK_TIMEOUT):
            session.run_script(_render_migrations("downgrade", "head:base"))
    except psycopg.errors.DependentObjectsStillExist as error:
        dependent = (error.diag.message_detail or "").partition("\n")[0]
        raise InputError(f"The schema dbscan_db is in use ({dependent}); drop that first.") from error
    session.execute("DROP TABLE IF EXISTS dbscan_db.alembic_version")
    if not session.fetch_one(load_statement("jobs.select_schema_dependent")):
        session.execute("DROP SCHEMA dbscan_db")


def _fetch_schema_info(session: Session) -> Any:
    """Return the schema's owner and this role's privileges on it, or None if it does not exist."""
    return session.fetch_one(load_statement("jobs.select_schema_info"), [list(_READ_TABLES)])


def _create_schema(session: Session) -> Any:
    role = format_identifier(session.fetch_one("SELECT current_user")[0])
    try:
        session.run_script(load_statement("jobs.create_schema"))
    except psycopg.errors.InsufficientPrivilege as error:
        raise InputError(
            "Saved jobs need a schema that this role may not create; "
            f"have the database's owner run: CREATE SCHEMA dbscan_db AUTHORIZATION {role}"
        ) from error
    return _fetch_schema_info(session)


def _require_access(schema_info: Any, access: Access) -> None:
    """Raise InputError, naming the role or the GRANT to use, unless this role has `access`."""
    if access != "read" and not (schema_info.manages and (access == "manage" or schema_info.no_stronger)):
        raise InputError(
            f"The jobs in this database belong to {schema_info.owner}, the owner of the schema dbscan_db; "
            "connect as that role."
        )
    if schema_info.installed and not schema_info.reads:
        role, tables = (
            format_identifier(schema_info.role),
            ", ".join(f"dbscan_db.{table}" for table in _READ_TABLES),
        )
        raise InputError(
            f"This role may not read the jobs; have {schema_info.owner} run: "
            f"GRANT USAGE ON SCHEMA dbscan_db TO {role}; GRANT SELECT ON {tables} TO {role}"
        )


def _fetch_version(session: Session, access: Access) -> str | None:
    """Check `access` and return the installed revision, if any. Raise InputError if it is newer than `HEAD`."""
    if not (schema_info := _fetch_schema_info(session)) or not schema_info.installed:
        return None
    _require_access(schema_info, access)
    version = session.fetch_one("SELECT max(version_num) FROM dbscan_db.alembic_version")[0]
    if version and version > HEAD:
        raise InputError(
            f"The schema dbscan_db is at version {version}, and this program knows only {HEAD}; upgrade dbscan_db."
        )
    return version


def _apply_migrations(session: Session, script: str) -> None:
    """Run `script`, accepting tables and columns that already exist, since subscribers must create them first."""
    script = re.sub(r"\b(CREATE TABLE|ADD COLUMN) ", r"\1 IF NOT EXISTS ", script)
    old_column_count = session.fetch_one(load_statement("jobs.count_columns"))
    session.run_script(script)
    (new_column_count,), ((publication,),) = session.execute_batch(
        load_statement("jobs.count_columns"), load_statement("jobs.select_publication")
    )
    if publication and new_column_count != old_column_count:  # raising undoes the script
        tables = re.findall(r"^(?:CREATE|ALTER) TABLE [^;]*;", script, re.MULTILINE)
        schema = load_statement("jobs.create_schema").as_string()
        ddl = " ".join(" ".join([f"{schema};", *tables]).split())
        raise build_publication_error("The storage for jobs", publication, ddl)


def _render_migrations(direction: str, revision_range: str) -> str:
    """Return Alembic's offline SQL for `revision_range`. `direction` is "upgrade" or "downgrade"."""
    script = io.StringIO()
    config = Config(output_buffer=script)
    config.set_main_option("script_location", str(files("dbscan_db.migrations")).replace("%", "%%"))
    getattr(command, direction)(config, revision_range, sql=True)
    return script.getvalue()

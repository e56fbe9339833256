"""Opening a session on any `db` argument, with the caller's connection settings and errors of dbscan_db."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import TransactionStatus
lazy import django.db.backends.base.base as django
lazy import sqlalchemy
lazy import sqlalchemy.orm
lazy from django.core.exceptions import SynchronousOnlyOperation
lazy from django.db import DatabaseError
lazy from sqlalchemy import orm

from dbscan_db.errors import Error, InputError
from dbscan_db.postgis.connect.session import ConnectionFactory, Session
from dbscan_db.postgis.connect.transport import Connection, PsycopgTransport, Transport
from dbscan_db.postgis.statements import load_statement

type Schemas = dict[str | None, str | None]

_CLOSED_MESSAGE = "is closed; pass an open one"
_FAILED_MESSAGE = "is in a failed transaction; roll that back first"
_UNUSABLE_STATUS_MESSAGES = {
    TransactionStatus.UNKNOWN: _CLOSED_MESSAGE,
    TransactionStatus.INERROR: _FAILED_MESSAGE,
    TransactionStatus.ACTIVE: "is busy with another statement; let that finish first",
}
_DEFAULT_PARAMETERS = {
    "fallback_application_name": "dbscan_db",
    "client_encoding": "utf8",
    "keepalives_idle": 60,  # the default takes two hours to detect an unreachable server
    "keepalives_interval": 10,
}
_ASYNC_MESSAGE = (
    "dbscan_db cannot use an async engine, connection or session, even through run_sync; call it in a thread "
    "with a URL or a plain engine, as in: await asyncio.to_thread(dbscan_db.cluster, engine.url, ...)."
)
_USE_PSYCOPG_HINT = "make the engine with postgresql+psycopg://, or pass a URL"
ROW_SECURITY_HINT = "run as a role with BYPASSRLS, or as its owner unless it has FORCE ROW LEVEL SECURITY."
type Database = (
    str
    | Connection
    | Transport
    | sqlalchemy.Engine
    | sqlalchemy.Connection
    | sqlalchemy.orm.Session
    | django.BaseDatabaseWrapper
)


def _resolve_connection(db: Any, stack: ExitStack) -> tuple[Transport | ConnectionFactory, Schemas]:
    """Return a transport over the caller's connection, or a connection factory, and the schema_translate_map.

    Cleanup is registered on `stack`. Raise `InputError` if `db` or its settings cannot be used.
    """
    if isinstance(db, Transport):
        return db, {}
    if isinstance(db, str):
        return partial(_connect_url, db), {}
    if isinstance(db, psycopg.Connection):
        return _borrow_connection(db), {}
    if hasattr(db, "ensure_connection"):
        return _borrow_django_connection(db), {}

    if isinstance(db, sqlalchemy.URL):
        return _resolve_connection(db.render_as_string(hide_password=False), stack)
    if isinstance(db, orm.scoped_session):
        db = db()
    if isinstance(db, orm.Session):
        db = _resolve_session_bind(db, stack)
    if not isinstance(db, sqlalchemy.Engine | sqlalchemy.Connection):
        raise InputError(_describe_unsupported_db(db))
    if db.dialect.is_async:
        raise InputError(_ASYNC_MESSAGE)
    if db.dialect.name != "postgresql":
        raise InputError(f"This is a {db.dialect.name} database; pass one on PostgreSQL, with PostGIS.")
    schemas = dict(db.get_execution_options().get("schema_translate_map") or {})
    if isinstance(db, sqlalchemy.Engine):
        _check_no_begin_hooks(db.dispatch.begin)
        if db.dialect.driver not in ("psycopg", "psycopg2"):
            raise InputError(
                f"The settings of a {db.dialect.driver} engine cannot be used; {_USE_PSYCOPG_HINT}."
            )
        return partial(
            _connect_psycopg_engine if db.dialect.driver == "psycopg" else _connect_psycopg2_engine, db
        ), schemas
    if db.closed:
        raise InputError(f"This connection {_CLOSED_MESSAGE}.")
    if db.dialect.driver != "psycopg":
        raise InputError(f"This connection uses {db.dialect.driver}, not psycopg 3; {_USE_PSYCOPG_HINT}.")
    if not db.in_transaction():
        _check_no_begin_hooks(db.dispatch.begin)
    return _borrow_connection(db.connection.driver_connection, in_transaction=db.in_transaction()), schemas


def open_url(url: str) -> Connection:
    """Open a connection in autocommit mode from a libpq or SQLAlchemy URL, or from key=value pairs."""
    url = re.sub(r"^postgres(ql)?\+\w+://", "postgresql://", url)
    try:
        url_parameters = conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        # psycopg's message may quote the password.
        raise InputError(
            "The database address cannot be read; write it as postgresql://user:password@host:5432/name, "
            "with any special character percent-encoded."
        ) from None
    # Part of a password with a bare @ or / would be taken for the host, and shown in the error.
    if re.match(r"postgres(ql)?://(?!\?)[^@/]*[@/][^?]*@", url):
        raise InputError(
            "The database address has a stray @ or /; in a password, write @ as %40 and / as %2F."
        )
    timeout_parameter = {} if os.environ.get("PGCONNECT_TIMEOUT") else {"connect_timeout": 10}
    settings: dict[str, Any] = _DEFAULT_PARAMETERS | timeout_parameter | url_parameters
    with _translate_connect_errors():
        return psycopg.connect(autocommit=True, prepare_threshold=None, **settings)


@contextmanager
def _translate_connect_errors(error_type: type[Exception] = psycopg.Error) -> Iterator[None]:
    """Convert an `error_type` raised while connecting to `InputError`."""
    try:
        yield
    except error_type as error:
        cause = " ".join(str(error).splitlines()[0].removeprefix("connection failed: ").split())
        raise InputError(
            f"Cannot connect to the database ({cause}); check `db`, and that the server is running."
        ) from None


def _borrow_connection(connection: Any, *, in_transaction: bool = False) -> PsycopgTransport:
    """Wrap the caller's psycopg connection, or raise `InputError` if its state is unusable.

    `in_transaction` means that the caller has begun a transaction. psycopg sends BEGIN only with the first
    statement, so one is executed here.
    """
    if state := _UNUSABLE_STATUS_MESSAGES.get(connection.info.transaction_status):
        raise InputError(f"This connection {state}.")
    if in_transaction:
        connection.execute("SELECT", prepare=False)
    return PsycopgTransport(connection)


@contextmanager
def _connect_url(url: str) -> Iterator[PsycopgTransport]:
    with closing(open_url(url)) as connection:
        yield PsycopgTransport(connection)


def _borrow_django_connection(db: Any) -> PsycopgTransport:
    """Wrap the psycopg connection of the Django database wrapper `db`."""
    if db.vendor != "postgresql":
        raise InputError(f"This is a {db.vendor} database; pass one on PostgreSQL, with PostGIS.")
    if db.needs_rollback:
        raise InputError(f"This connection {_FAILED_MESSAGE}.")
    try:
        with _translate_connect_errors(DatabaseError):
            db.ensure_connection()
    except SynchronousOnlyOperation:
        raise InputError(
            "Django does not allow async code to use its connection; wrap the call in sync_to_async."
        ) from None
    return _borrow_connection(db.connection, in_transaction=not db.get_autocommit())


def _resolve_session_bind(session: orm.Session, stack: ExitStack) -> Any:
    """Flush the ORM `session`, and return its connection if it is in a transaction, or else its bind."""
    if session.bind is None:
        raise InputError("This session has no engine of its own; pass its connection for the table's class.")
    session.flush()
    if session.expire_on_commit:
        stack.callback(session.expire_all)  # otherwise its objects would keep stale labels
    if session.in_transaction():
        return session.connection()
    _check_no_begin_hooks(session.dispatch.after_begin)
    return session.get_bind()


def _check_no_begin_hooks(hooks: Any) -> None:
    """Raise `InputError` if there are `hooks`, since the run's own transactions would not trigger them."""
    if hooks:
        raise InputError(
            "A hook that sets up each transaction would miss those of this run; "
            "begin a transaction on a psycopg 3 connection or session, and pass that."
        )


@contextmanager
def _connect_outside_pool(engine: sqlalchemy.Engine) -> Iterator[sqlalchemy.Connection]:
    """Connect as `engine` would, with its hooks and options, without waiting for a slot in its pool."""
    pool = engine.pool.recreate()
    try:
        with _translate_connect_errors(engine.dialect.loaded_dbapi.Error):
            pooled = pool.connect()
        with sqlalchemy.Connection(engine, pooled) as connection:
            pooled.commit()  # a hook's open transaction would be taken for a caller's, and never be committed
            yield connection
    finally:
        pool.dispose()


@contextmanager
def _connect_psycopg_engine(engine: sqlalchemy.Engine) -> Iterator[PsycopgTransport]:
    with _connect_outside_pool(engine) as connection:
        yield _borrow_connection(connection.connection.driver_connection)


@contextmanager
def _connect_psycopg2_engine(engine: sqlalchemy.Engine) -> Iterator[PsycopgTransport]:
    """Open a psycopg 3 connection with the parameters of the psycopg2 `engine`.

    Both drivers wrap libpq, so connection parameters carry over. Session state does not, so raise
    `InputError` if the engine sets any.
    """
    hooks = (*engine.pool.dispatch.connect, *engine.pool.dispatch.checkout, *engine.dispatch.engine_connect)
    has_user_hooks = any(not hook.__module__.startswith("sqlalchemy.") for hook in hooks)
    with _connect_outside_pool(engine) as connection:
        driver_connection: Any = connection.connection.driver_connection
        if (
            has_user_hooks
            or connection.exec_driver_sql(load_statement("session.check_session_state").as_string()).scalar()
        ):
            raise InputError(
                f"What this psycopg2 engine sets after connecting cannot be used; {_USE_PSYCOPG_HINT}."
            )
        parameters = {name: value for name, value in driver_connection.get_dsn_parameters().items() if value}
        conninfo, read_only = (
            make_conninfo(**parameters, password=driver_connection.info.password or None),
            driver_connection.readonly,
        )
    with closing(open_url(conninfo)) as psycopg_connection:
        psycopg_connection.read_only = read_only
        yield PsycopgTransport(psycopg_connection)


def _describe_unsupported_db(db: Any) -> str:
    """Return the error message for a `db` of an unsupported type."""
    db_type = type(db)
    if db_type.__name__.lower().startswith("async") or db_type.__module__.startswith("asyncpg"):
        return _ASYNC_MESSAGE
    name = "psycopg2 connection" if db_type.__module__.startswith("psycopg2") else db_type.__name__
    fix = (
        "to cluster a frame, call dbscan_db.labels"
        if hasattr(db, "__array__")
        else "pass a URL, a psycopg 3 or Django connection, or a SQLAlchemy engine, connection or session"
    )
    return f"`db` cannot be a {name}; {fix}."


@contextmanager
def open_session(db: Database, *, timeout: timedelta | None = None) -> Iterator[Session]:
    """Yield a session in a transaction, which commits on success unless it is the caller's."""
    with translate_errors(), ExitStack() as stack:
        transport_or_factory, schemas = _resolve_connection(db, stack)
        if isinstance(transport_or_factory, Transport):
            session = Session(transport_or_factory, None, timeout)
        else:
            session = Session(stack.enter_context(transport_or_factory()), transport_or_factory, timeout)
        session.schemas = schemas
        yield stack.enter_context(session.open_transaction())


@contextmanager
def translate_errors() -> Iterator[None]:
    """Convert psycopg and encoding errors in the block to `Error` or `InputError`, with a suggested fix."""
    try:
        yield
    except psycopg.Error as error:
        cause = (error.diag.message_primary or str(error)).splitlines()[0].rstrip(".")
        hint = (error.diag.message_hint or "").partition("\n")[0]
        error_type, message = _classify_error(error)
        raise error_type(message.format(cause, hint=hint[:1].lower() + hint[1:])) from error
    except UnicodeEncodeError as error:
        invalid_text = error.object[error.start : error.end]
        raise InputError(
            f"{invalid_text!a} is not {error.encoding} text; retype the name or value that holds it."
        ) from error


def _classify_error(error: psycopg.Error) -> tuple[type[Error], str]:
    """Return the exception class for `error`, and a message template with slots for the cause and hint."""
    sqlstate = error.sqlstate or ""
    # source_function is independent of the locale. PL/Python omits it, so the English message is the fallback.
    if error.diag.source_function == "check_enable_rls" or "affected by row-level security" in str(error):
        return InputError, f"Some rows may be hidden ({{}}); {ROW_SECURITY_HINT}"
    if sqlstate == "42501":
        return InputError, "The database refused ({}); have that privilege granted, or use another role."
    if sqlstate == "25006":
        return (
            InputError,
            "A write was refused ({}); filters may only read, and labels need a primary server.",
        )
    if sqlstate == "57014":
        return Error, "The server stopped a statement ({}); raise statement_timeout for this role and rerun."
    if sqlstate == "25P04":
        return (
            Error,
            "The server ended a transaction ({}); raise transaction_timeout for this role and rerun.",
        )
    if sqlstate in ("40001", "40P01"):
        return Error, "The run met another session's work ({}) and its own was undone; run it again."
    if sqlstate == "55000" and error.diag.message_hint:
        return InputError, "The database refused ({}); {hint}"
    if sqlstate == "55P03":
        return Error, "Another session holds a lock that this run needs ({}); rerun when it has finished."
    if sqlstate.startswith(("57P", "08", "25P03")) or (
        not sqlstate and isinstance(error, psycopg.OperationalError)
    ):
        return Error, "The connection was lost ({}) and uncommitted work was undone; run it again."
    if sqlstate.startswith(("22", "23", "42")):
        return InputError, "The database rejected the request ({}); correct the option or the data it names."
    return (
        Error,
        "The database reported an error ({}); uncommitted work was undone, so remove the cause and rerun.",
    )

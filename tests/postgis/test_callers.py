"""Every supported type of `db` and `table`, and the state of the caller's connection after a run."""

import asyncio
import subprocess
import sys
from contextlib import closing

import live
import numpy as np
import psycopg
import psycopg2
import pytest
import sqlalchemy as sa
from geoalchemy2 import Geometry
from live import FAR, NEAR, NEW, OLD, fetch_value, hold_transaction
from oracle import fill_table, read_column
from psycopg.conninfo import make_conninfo
from psycopg.rows import dict_row
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import dbscan_db
from dbscan_db import Error, InputError
from dbscan_db.postgis.connect.session import MIN_POSTGRESQL_VERSION, check_server_version

INSERT_ROW = "INSERT INTO t (id, geom) VALUES (8, 'SRID=32632;POINT(91 0)')"
LABELS_WITH_NEW_ROW = [1, 1, 1, 2, 2, 2, 3, 3]
CALLER_SETTINGS = (
    "SET work_mem = '5MB'; SET lock_timeout = '7s'; SET enable_hashjoin = off; SET enable_seqscan = off"
)


class Base(orm.DeclarativeBase):
    pass


class Site(Base):
    __tablename__ = "t"
    number = orm.mapped_column("id", sa.Integer, primary_key=True)
    shape = orm.mapped_column("geom", Geometry("POINT", 32632))
    zone = orm.mapped_column("cluster_id", sa.BigInteger)


@pytest.fixture
def engine(url, conn):
    live.run_clustering(conn)
    engine = sa.create_engine(
        url.replace("postgresql:", "postgresql+psycopg:", 1), pool_size=1, max_overflow=0
    )
    yield engine
    engine.dispose()


@pytest.fixture
def caller(url, conn):
    """A psycopg connection without autocommit, with non-default settings."""
    live.run_clustering(conn)
    with closing(psycopg.connect(url)) as caller:
        caller.execute(CALLER_SETTINGS)
        caller.commit()
        yield caller


def get_session_state(caller):
    """Return all state that a run could leave in a session, except an open transaction's locks and idle tables."""
    status = caller.info.transaction_status.name
    query = """SELECT ARRAY(SELECT name || '=' || setting FROM pg_settings WHERE name !~ '[.]'),
        ARRAY(SELECT relname FROM pg_class WHERE relnamespace = pg_my_temp_schema() AND relkind <> 'i'
            AND NOT (relname LIKE '%_idle' AND pg_relation_size(oid) = 0 AND {in_transaction})),
        ARRAY(SELECT name FROM pg_prepared_statements)""".format(in_transaction=status != "IDLE")
    with caller.transaction():
        return status, caller.autocommit, caller.row_factory, caller.execute(query, prepare=False).fetchone()


def count_advisory_locks(conn):
    in_this_database = "database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    return fetch_value(
        conn, f"SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND {in_this_database}"
    )


@pytest.mark.parametrize("url_style", ["postgresql:", "postgres:", "postgresql+psycopg2:", "pairs", "object"])
def test_every_url_style_is_accepted(url, conn, url_style):
    live.create_table(conn)
    db = {"pairs": make_conninfo(url), "object": sa.make_url(url)}.get(url_style)
    dbscan_db.cluster(db or url.replace("postgresql:", url_style, 1), "t", **NEAR)
    assert read_column(conn) == OLD
    live.assert_nothing_left(conn)


@pytest.mark.parametrize("options", [{}, {"into": "labels"}, {"strategy": "index", "role_column": "role"}])
def test_idle_connection_is_committed_and_its_state_restored(conn, caller, options):
    caller.row_factory, caller.cursor_factory, caller.prepare_threshold = dict_row, psycopg.ClientCursor, 0
    caller.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
    before = get_session_state(caller)
    dbscan_db.cluster(caller, "t", **FAR, **options)
    assert read_column(conn, table=options.get("into", "t")) == NEW
    assert (get_session_state(caller), count_advisory_locks(conn)) == (before, 0)


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
@pytest.mark.parametrize("options", [{}, {"into": "labels"}, {"role_column": "role"}])
def test_run_joins_open_transaction_without_committing(conn, caller, level, options):
    initial_dump = live.dump_database(conn)
    caller.execute(
        f"SET TRANSACTION ISOLATION LEVEL {level}; SET LOCAL jit = on; SET LOCAL work_mem = '6MB'; {INSERT_ROW}"
    )
    before = get_session_state(caller)
    for _ in range(2):
        dbscan_db.cluster(caller, "t", **NEAR, **options)
    assert read_column(caller, table=options.get("into", "t")) == LABELS_WITH_NEW_ROW
    assert get_session_state(caller) == before
    caller.rollback()
    assert (live.dump_database(conn), count_advisory_locks(conn)) == (initial_dump, 0)


def test_a_callers_commit_keeps_its_own_settings(conn, caller):
    before = get_session_state(caller)
    caller.execute(f"SET LOCAL work_mem = '6MB'; {INSERT_ROW}")
    dbscan_db.cluster(caller, "t", **NEAR)
    caller.commit()
    assert (read_column(conn), get_session_state(caller), count_advisory_locks(conn)) == (
        LABELS_WITH_NEW_ROW,
        before,
        0,
    )


@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize(
    "options", [{"where": "nonsense"}, {"where": "1 / (id - 3) > 0", "into": "labels"}, {"timeout": "0.3s"}]
)
def test_a_failure_leaves_the_connection_and_its_transaction_usable(
    url, conn, caller, in_transaction, options
):
    live.block_at_row(conn)
    if in_transaction:
        caller.execute(INSERT_ROW)
    before = get_session_state(caller)
    with hold_transaction(url), pytest.raises(Error):
        dbscan_db.cluster(caller, "t", **FAR, **options)
    assert get_session_state(caller) == before
    live.wait_until(lambda: not count_advisory_locks(conn))
    caller.commit()
    assert read_column(conn) == OLD + ([None] if in_transaction else [])


def test_a_callers_deferred_constraints_stay_deferred(conn, caller):
    conn.execute("CREATE TABLE child (parent int REFERENCES t INITIALLY DEFERRED)")
    caller.execute("INSERT INTO child VALUES (8)")
    dbscan_db.cluster(caller, "t", **FAR)
    caller.execute(f"INSERT INTO child VALUES (8); {INSERT_ROW}")
    caller.commit()
    assert read_column(conn) == [*NEW, None]


def test_callers_temporary_table_is_clustered(caller):
    caller.execute(
        "CREATE TEMPORARY TABLE mine (LIKE t INCLUDING INDEXES); INSERT INTO mine SELECT id, geom FROM t"
    )
    caller.commit()
    dbscan_db.cluster(caller, "mine", workers=2, **NEAR)
    assert read_column(caller, table="mine") == OLD


@pytest.mark.parametrize("mechanism", ["attribute", "setting"])
def test_a_read_only_connection_can_only_do_a_dry_run(conn, caller, mechanism):
    if mechanism == "attribute":
        caller.read_only = True
    else:
        caller.execute("SET default_transaction_read_only = on")
        caller.commit()
    before = get_session_state(caller)
    assert dbscan_db.cluster(caller, "t", dry_run=True, **FAR).written == 4
    with pytest.raises(InputError, match="read-only"):
        dbscan_db.cluster(caller, "t", **FAR)
    assert (read_column(conn), get_session_state(caller), count_advisory_locks(conn)) == (OLD, before, 0)


def test_unusable_db_or_table_raises_input_error(url, caller):
    with pytest.raises(psycopg.DataError):
        caller.execute("SELECT 1 / 0")
    with pytest.raises(InputError, match="roll that back"):
        dbscan_db.cluster(caller, "t", **FAR)
    caller.close()
    engine = sa.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(url), poolclass=sa.NullPool
    )
    (closed := engine.connect()).close()
    for db, table, message in [
        (caller, "t", "is closed"),
        (closed, "t", "is closed"),
        (None, "t", "needs a table's name and `db`"),
        (np.zeros((3, 2)), "t", "dbscan_db.labels"),
        (orm.Session(), "t", "no engine"),
        (sa.create_engine("sqlite://"), "t", "sqlite database"),
        (sa.create_engine("postgresql+psycopg:///?host=/no/such/directory"), "t", "Cannot connect"),
        (engine, 5, "is not a table"),
    ]:
        with pytest.raises(InputError, match=message):
            dbscan_db.cluster(db, table, **FAR)


@pytest.mark.parametrize("table", [Site, Site.__table__, sa.table("t", schema="public")])
def test_an_engine_needs_no_slot_in_its_pool(conn, engine, table):
    with engine.connect():
        dbscan_db.cluster(engine, table, geom=Site.shape, key=Site.number, column=Site.zone, workers=2, **FAR)
    assert read_column(conn) == NEW


def test_an_engines_hooks_apply_and_the_labels_are_committed(conn, engine):
    conn.execute("CREATE SCHEMA tenant; ALTER TABLE t SET SCHEMA tenant")
    sa.event.listen(engine, "connect", lambda driver, _: driver.execute("SET search_path = tenant"))
    dbscan_db.cluster(engine, "t", overwrite=True, **FAR)
    assert read_column(conn, table="tenant.t") == NEW


def test_a_schema_translate_map_picks_the_table(conn, engine):
    conn.execute("CREATE SCHEMA tenant")
    fill_table(conn, live.POSITIONS, table="tenant.t")
    dbscan_db.cluster(engine.execution_options(schema_translate_map={None: "tenant"}), Site, **FAR)
    assert (read_column(conn), read_column(conn, table="tenant.t")) == (OLD, NEW)


def test_sqlalchemy_connection_controls_the_transaction(conn, engine):
    with engine.connect() as connection:
        with connection.begin() as transaction:
            dbscan_db.cluster(connection, Site, **FAR)
            assert connection.scalars(sa.select(Site.zone)).all() == NEW
            transaction.rollback()
        assert read_column(conn) == OLD
        dbscan_db.cluster(connection, Site, **FAR)
        assert (read_column(conn), connection.in_transaction()) == (NEW, False)


@pytest.mark.parametrize("scoped", [False, True])
def test_orm_session_is_flushed_and_expired(conn, engine, scoped):
    session = orm.scoped_session(orm.sessionmaker(engine)) if scoped else orm.Session(engine)
    with closing(session):
        session.add(added := Site(number=8, shape="SRID=32632;POINT(91 0)", zone=None))
        dbscan_db.cluster(session, Site, **NEAR)
        assert (added.zone, read_column(conn)) == (3, OLD)
        session.commit()
        assert read_column(conn) == LABELS_WITH_NEW_ROW
        dbscan_db.cluster(session, Site, **FAR)
        assert read_column(conn) == [1] * 8


def test_single_table_subclass_is_rejected_and_expression_filter_is_accepted(conn):
    class ShopBase(orm.DeclarativeBase):
        pass

    class Shop(ShopBase):
        __tablename__ = "t"
        id = orm.mapped_column(sa.Integer, primary_key=True)
        brand = orm.mapped_column(sa.Text)
        __mapper_args__ = {"polymorphic_on": "brand"}  # noqa: RUF012

    class Cafe(Shop):
        __mapper_args__ = {"polymorphic_identity": "it's 100%"}  # noqa: RUF012

    fill_table(conn, range(3), brand=("text", ["it's 100%", "it's 100%", "other"]))
    with pytest.raises(InputError, match="shares its table"):
        dbscan_db.cluster(conn, Cafe, eps=1)
    assert dbscan_db.cluster(conn, Shop, eps="1 meter", where=Shop.brand == "it's 100%").rows == 2
    with pytest.raises(InputError, match="try min_points"):
        dbscan_db.cluster(conn, Shop, eps=1, min_samples=3)


def create_test_engine(url, driver, **options):
    return sa.create_engine(
        url.replace("postgresql:", f"postgresql+{driver}:", 1), poolclass=sa.NullPool, **options
    )


@pytest.fixture
def tenant(conn):
    live.run_clustering(conn)
    conn.execute("CREATE SCHEMA tenant")
    fill_table(conn, live.POSITIONS, table="tenant.t")


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_an_engine_is_used_with_its_own_settings(url, conn, tenant, driver):
    engine = create_test_engine(
        url, driver, connect_args={"options": "-csearch_path=tenant,public"}, isolation_level="AUTOCOMMIT"
    )
    dbscan_db.cluster(engine, "t", workers=2, **FAR)
    assert (read_column(conn), read_column(conn, table="tenant.t")) == (OLD, NEW)
    with pytest.raises(InputError, match="read-only"):
        dbscan_db.cluster(
            create_test_engine(url, driver).execution_options(postgresql_readonly=True), "t", **FAR
        )
    with pytest.raises(InputError, match="Cannot connect"):
        dbscan_db.cluster(
            create_test_engine(url, driver, connect_args={"dbname": "no_such_database"}), "t", **FAR
        )
    assert read_column(conn) == OLD


def test_non_transferable_connection_settings_are_rejected(url, conn, tenant):
    def creator():
        raw_connection = psycopg2.connect(url)
        raw_connection.cursor().execute("SET search_path = tenant, public; COMMIT")
        return raw_connection

    connect_hook_engine, begin_hook_engine = (
        create_test_engine(url, "psycopg2"),
        create_test_engine(url, "psycopg"),
    )
    sa.event.listen(
        connect_hook_engine, "connect", lambda driver, _: driver.cursor().execute("SET app.tenant = 1")
    )
    sa.event.listen(
        begin_hook_engine, "begin", lambda c: c.connection.execute("SET LOCAL search_path = tenant")
    )
    with (
        create_test_engine(url, "psycopg2").connect() as psycopg2_connection,
        closing(psycopg2.connect(url)) as dbapi_connection,
    ):
        for db, message in [
            (connect_hook_engine, "sets after connecting"),
            (create_test_engine(url, "psycopg2", creator=creator), "sets after connecting"),
            (begin_hook_engine, "each transaction"),
            (psycopg2_connection, "uses psycopg2"),
            (dbapi_connection, "psycopg2 connection"),
        ]:
            with pytest.raises(InputError, match=message):
                dbscan_db.cluster(db, "t", **FAR)
    with begin_hook_engine.begin() as connection:
        dbscan_db.cluster(connection, "t", **FAR)
    assert (read_column(conn), read_column(conn, table="tenant.t")) == (OLD, NEW)


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_async_db_is_rejected_and_to_thread_works(url, conn, driver):
    live.run_clustering(conn)

    async def main():
        engine = create_async_engine(url.replace("postgresql:", f"postgresql+{driver}:", 1))
        async with engine.connect() as connection, AsyncSession(engine) as session:
            for db in (engine, engine.sync_engine, connection, session):
                with pytest.raises(InputError, match="to_thread"):
                    dbscan_db.cluster(db, "t", **FAR)
            for db in (connection, session):
                with pytest.raises(InputError, match="to_thread"):
                    await db.run_sync(dbscan_db.cluster, "t", **FAR)
        await asyncio.to_thread(dbscan_db.cluster, engine.url, "t", **FAR)
        await engine.dispose()

    asyncio.run(main())
    assert read_column(conn) == NEW


DJANGO_SCRIPT = """
import sys, django, psycopg.conninfo, pytest, dbscan_db
from django.conf import settings
parameters = psycopg.conninfo.conninfo_to_dict(sys.argv[1])
default = {"ENGINE": "django.db.backends.postgresql", "NAME": parameters.pop("dbname"), "OPTIONS": parameters}
settings.configure(DATABASES={"default": default})
django.setup()
from django.db import connection, connections, models, transaction

class Site(models.Model):
    cluster_id = models.BigIntegerField(null=True)
    class Meta:
        app_label, db_table = "app", '"tenant"."t"'

def read_labels():
    return list(Site.objects.order_by("id").values_list("cluster_id", flat=True))

dbscan_db.cluster(connections["default"], Site, **{NEAR})
assert read_labels() == {OLD}
with transaction.atomic():
    dbscan_db.cluster(connection, Site, **{FAR})
    assert read_labels() == {NEW}
    transaction.set_rollback(True)
with pytest.raises(dbscan_db.InputError, match="QuerySet"):
    dbscan_db.cluster(connection, Site.objects.filter(id=1), **{FAR})
"""


def test_django_connection_and_model_are_accepted(url, conn, tenant):
    """Run in a subprocess, since Django's settings are global."""
    script = DJANGO_SCRIPT
    for name, value in {"NEAR": NEAR, "FAR": FAR, "OLD": OLD, "NEW": NEW}.items():
        script = script.replace(f"{{{name}}}", repr(value))
    subprocess.run([sys.executable, "-c", script, url], check=True)
    assert read_column(conn, table="tenant.t") == OLD


def test_an_old_server_is_refused(conn):
    with pytest.raises(InputError, match=f"needs at least PostgreSQL {MIN_POSTGRESQL_VERSION} "):
        check_server_version(MIN_POSTGRESQL_VERSION - 1, "3.10.0")
    check_server_version(MIN_POSTGRESQL_VERSION, "3.10.0dev")
    live.create_table(conn)
    conn.execute("UPDATE pg_extension SET extversion = '2.5.5' WHERE extname = 'postgis'")
    with pytest.raises(InputError, match=r"PostGIS 2\.5\.5, and dbscan_db needs"):
        dbscan_db.cluster(conn, "t", **NEAR)

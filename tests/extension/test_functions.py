"""The SQL functions' results equal those of the library and of the oracle."""

import json
import random

import oracle
import psycopg
import pytest
from live import NEW, OLD, POSITIONS, fetch_value
from oracle import fill_table, make_square, read_column
from psycopg import errors

import dbscan_db
from dbscan_db.engine.request import get_declared_options
from dbscan_db.extension.messages import get_argument_name

NEAR = "eps => '1m', min_points => 2"


def format_arguments(options):
    return ", ".join(
        f"{get_argument_name(name)} => {psycopg.sql.quote(value)}" for name, value in options.items()
    )


def fetch_labels(conn, query="SELECT * FROM t", **options):
    rows = conn.execute(f"SELECT * FROM dbscan_labels($q${query}$q$, {format_arguments(options)})")
    return {key: (label, role) for key, label, role in rows}


def fill_random_table(conn, seed, shape=lambda x, y: (x, y), **extra_columns):
    rng = random.Random(seed)
    shapes = [shape(rng.randrange(20), rng.randrange(20)) for _ in range(80)]
    days = [f"2024-01-{rng.randint(1, 9)}" for _ in range(81)]
    kinds, sizes = rng.choices(["it's", "a\\b", "é$1;"], k=81), rng.choices(range(1, 5), k=81)
    fill_table(
        conn, [*shapes, None], kind_=("text", kinds), w=("int", sizes), day=("date", days), **extra_columns
    )


@pytest.mark.parametrize("seed", range(6))
def test_labels_match_oracle(sql, seed):
    fill_random_table(sql, seed, make_square if seed % 2 else lambda x, y: (x, y))
    eps, min_points = 1 + seed % 3, 3 + seed // 3
    neighbor_condition, distance = f"ST_DWithin(a.geom, b.geom, {eps})", "ST_Distance(a.geom, b.geom)"
    assert fetch_labels(sql, eps=eps, min_points=min_points) == oracle.compute_expected_labels(
        sql, neighbor_condition, distance, min_points=min_points
    )


@pytest.mark.parametrize(
    "options",
    [
        {"eps": "2m", "where": "kind_ <> 'é$1;' -- a $1 note;"},
        {"eps": "3m", "group_by": "kind_", "min_points": 2},
        {"eps": "3m", "time": "day", "time_eps": "2d", "weight": "w", "min_weight": 6.5},
        {"eps": "3m", "predicate": "a.w = b.w", "min_points": 2, "no_borders": True},
        {"eps": "2m", "min_cluster_size": 6},
        {"eps": 0.4, "features": "w,id", "standardize": True},
        {"method": "hdbscan"},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_match_library(sql, options):
    fill_random_table(sql, 0)
    expected = oracle.cluster_table(sql, **options)
    assert len({label for label, _ in expected.values()}) > 1
    assert fetch_labels(sql, **options) == expected
    sql.execute(
        f"SELECT dbscan_cluster('t', into_table => 'own', role_column => NULL, {format_arguments(options)})"
    )
    assert {
        key: (label, role) for key, label, role in sql.execute("SELECT id, cluster_id, role FROM own")
    } == expected


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("uuid", "md5(id::text)::uuid"),
        ("text", """'a "b", \\{é} ' || id"""),
        ("char(3)", "id::char(3)"),
        ("timestamptz", "'2024-01-13'::timestamptz + id * interval '1 day'"),
        ("numeric", "id / 4.0"),
        ("bytea", "int4send(id)"),
        ("int", "-id"),
    ],
)
def test_labels_support_any_key_type(sql, kind, key):
    fill_table(sql, POSITIONS)
    sql.execute(
        f"CREATE TABLE k AS SELECT {key} AS key, geom, id AS place FROM t; ALTER TABLE k ADD PRIMARY KEY (key)"
    )
    sql.execute("SET LOCAL DateStyle = 'SQL, DMY'")
    call = f"dbscan_labels('SELECT key, geom FROM k', key_type => NULL::{kind}, {NEAR})"
    labels = [
        row[0] for row in sql.execute(f"SELECT cluster_id FROM {call} JOIN k ON key = id ORDER BY place")
    ]
    assert labels in (OLD, [2, 2, 2, 1, 1, 1, None])
    sql.execute(f"SELECT dbscan_cluster('k', {NEAR})")
    assert [row[0] for row in sql.execute("SELECT cluster_id FROM k ORDER BY place")] == labels
    assert fetch_value(sql, "SHOW DateStyle") == "SQL, DMY"


@pytest.mark.parametrize("kind", ["uuid", "text", "varchar"])
@pytest.mark.parametrize("eps", ["'1'", "1.0"])
def test_the_usual_key_types_can_be_named_last(sql, kind, eps):
    fill_table(sql, POSITIONS)
    query = f"SELECT md5(id::text)::{kind}, geom FROM t"
    call = f"dbscan_labels('{query}', eps => {eps}, min_points => 3, key_type => NULL::{kind})"
    joined = f"SELECT count(cluster_id) FROM {call} l JOIN t ON md5(t.id::text)::{kind} = l.id"
    assert fetch_value(sql, joined) == 6


SHAPES = [
    None,
    "POINT EMPTY",
    "POLYGON EMPTY",
    "POINT({x} {y})",
    "POINT Z ({x} {y} 5)",
    "MULTIPOINT M ({x} {y} 1)",
    "POINT ZM ({x} {y} 5 1)",
    "LINESTRING Z ({x} {y} 1, {x}.5 {y} 2)",
    "MULTIPOLYGON((({x} {y}, {x}.9 {y}, {x} {y}.9, {x} {y}), ({x}.1 {y}.1, {x}.3 {y}.1, {x}.1 {y}.3, {x}.1 {y}.1)))",
    "GEOMETRYCOLLECTION(POINT({x} {y}), GEOMETRYCOLLECTION(LINESTRING({x} {y}, {x} {y}.7)))",
]


@pytest.mark.parametrize("forms", [3, 5, 7, len(SHAPES)])
@pytest.mark.parametrize(("srid", "kind", "eps"), [(32632, "geometry", 1.65), (4326, "geography", 185_000)])
def test_mixed_geometry_types_match_oracle(sql, forms, srid, kind, eps):
    rng = random.Random(forms)
    shapes = rng.choices(SHAPES[:forms], k=60)
    fill_table(
        sql, [s and s.format(x=rng.randrange(12), y=rng.randrange(12)) for s in shapes], srid, kind=kind
    )
    neighbor_condition, distance = f"ST_DWithin(a.geom, b.geom, {eps})", "ST_Distance(a.geom, b.geom)"
    expected = oracle.compute_expected_labels(
        sql, neighbor_condition, distance, min_points=2, usable="NOT ST_IsEmpty(geom::geometry)"
    )
    assert (
        fetch_labels(sql, "SELECT * FROM t ORDER BY md5(id::text)", eps=f"{eps}m", min_points=2) == expected
    )


@pytest.mark.parametrize("srid", [32632, 3857, 4326])
def test_min_area_matches_library_in_any_crs(sql, srid):
    fill_random_table(sql, 2, make_square)
    sql.execute(f"UPDATE t SET geom = ST_Transform(geom, {srid})")
    options = {"eps": "1.2m", "min_area": "2.5m2"}
    assert fetch_labels(sql, **options) == oracle.cluster_table(sql, **options)


def test_extreme_bigint_keys_round_trip(sql):
    keys = [-(2**63), -1, 0, 10, 2**63 - 1]
    assert (
        sorted(fetch_labels(sql, f"SELECT k, ST_Point(0, 0) FROM unnest('{set(keys)}'::int8[]) k", eps=1))
        == keys
    )


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT geom, id FROM t", "first column must be its key"),
        ("SELECT FROM t", "first column must be its key"),
        ("SELECT id / 2, geom FROM t", "the same in several rows"),
        ("SELECT nullif(id, 3), geom FROM t", "is NULL or"),
        ("SELECT id FROM t", "no geometry"),
        ("SELECT id, geom, geom FROM t", "several geometries"),
        ("SELECT id, ST_SetSRID(geom, 32631 + id % 2) FROM t", "SRIDs 32631, 32632"),
        ("SELECT id, ST_ForceCurve(ST_Buffer(geom, 1)) FROM t", "ST_ForceSFS"),
    ],
)
def test_invalid_query_error_names_the_cause(sql, query, message):
    fill_table(sql, POSITIONS)
    with pytest.raises(errors.InvalidParameterValue, match=message):
        fetch_labels(sql, query, eps=1)


def test_labels_run_in_nested_views_and_read_only_transactions(sql):
    fill_table(sql, POSITIONS)
    call = f"dbscan_labels('SELECT id, geom FROM public.t;', {NEAR})"
    sql.execute(
        f"CREATE VIEW v AS SELECT * FROM {call}; CREATE MATERIALIZED VIEW m AS WITH c AS (TABLE v) TABLE c"
    )
    sql.execute("REFRESH MATERIALIZED VIEW m; CREATE TEMP TABLE mine AS SELECT id, geom FROM t WHERE id > 3")
    sql.execute("SET LOCAL transaction_read_only = on")
    assert read_column(sql, table="v") == read_column(sql, table="m") == OLD
    assert fetch_labels(sql, "TABLE mine", eps=1, min_points=2)[4] == (1, "core")
    inner = "SELECT id, geom FROM t JOIN v USING (id) WHERE cluster_id = 2"
    assert set(fetch_labels(sql, inner, eps=1)) == {4, 5, 6}
    assert fetch_labels(sql, "SELECT id, geom FROM t WHERE false", eps=1) == {}


def test_the_command_and_the_function_rerun_each_others_output(conn, cli):
    fill_table(conn, POSITIONS)
    call = f"SELECT dbscan_cluster('t', {NEAR}, role_column => 'role', summary => 's')"
    sql_result = fetch_value(conn, call)
    assert (read_column(conn), sql_result["written"]) == (OLD, 7)
    summary = conn.execute("TABLE s").fetchall()
    flags = ["--min-points", "2", "--role-column", "role", "--summary", "s", "--json"]
    cli_result = json.loads(cli("cluster", "t", "--eps", "1m", *flags).stdout)
    assert (cli_result["written"], cli_result.keys(), conn.execute("TABLE s").fetchall()) == (
        0,
        sql_result.keys(),
        summary,
    )
    assert not cli("cluster", "t", "--eps", "100m", *flags).returncode
    assert read_column(conn) == NEW
    assert fetch_value(conn, call)["events"]["split"] == 1
    assert read_column(conn) == [1, 1, 1, 3, 3, 3, None]


def test_a_write_is_part_of_the_callers_transaction_and_leaves_its_settings(sql):
    fill_table(sql, POSITIONS)
    settings = "SELECT array_agg(name || setting) FROM pg_settings WHERE name !~ '[.]'"
    sql.execute("SET LOCAL work_mem = '5MB'; SET LOCAL jit = on")
    before = fetch_value(sql, settings)
    with sql.transaction(force_rollback=True):
        sql.execute(f"SELECT dbscan_cluster('t', {NEAR})")
        assert (read_column(sql), fetch_value(sql, settings)) == (OLD, before)
    assert len(sql.execute("TABLE t").description) == 2


def test_suggest_matches_library(sql):
    fill_random_table(sql, 1)
    suggestion = dbscan_db.suggest(sql, "t", min_points=3, noise="20%")
    expected = [(t.eps, t.clusters, t.core, t.noise, t.eps == suggestion.eps) for t in suggestion.trials]
    for source, noise in (("t", "'20%'"), ("t", "0.2"), ("SELECT geom FROM t", "0.2")):
        call = f"SELECT * FROM dbscan_suggest('{source}', min_points => 3, noise => {noise})"
        assert sql.execute(call).fetchall() == expected


@pytest.mark.parametrize(
    ("call", "kind", "cause", "hint"),
    [
        ("dbscan_cluster('t')", errors.InvalidParameterValue, "No neighborhood", "eps => '150m'"),
        ("dbscan_cluster('tt', eps => 1)", errors.UndefinedTable, "There is no table", "public.t"),
        (
            "dbscan_cluster(NULL, eps => 1)",
            errors.InvalidParameterValue,
            "table_name cannot",
            "first argument",
        ),
        (
            "dbscan_cluster('t', eps => 1, time_column => 'x')",
            errors.InvalidParameterValue,
            "time_column and",
            "time_column => 'seen_at', time_eps => '3d'",
        ),
        ("dbscan_cluster('t', eps => 1, group_by => 'x')", errors.UndefinedColumn, "public.t has no", ""),
        ("dbscan_cluster('t', eps => 1, where_sql => 'x')", errors.UndefinedColumn, "where_sql", ""),
        ("dbscan_labels('SELECT id / 0, geom FROM t', eps => 1)", errors.DivisionByZero, "The database", ""),
        (
            "dbscan_labels('SELECT md5(id::text), geom FROM t', eps => 1)",
            errors.DatatypeMismatch,
            "The key",
            "key_type => NULL::text as the first named argument",
        ),
        (
            "dbscan_labels('SELECT (id, 1), geom FROM t', eps => 1)",
            errors.InvalidParameterValue,
            "The key is a row",
            "::text",
        ),
        (
            "dbscan_cluster('t', eps => 1, into_table => 'pg_temp.labels')",
            errors.InvalidParameterValue,
            "An output cannot be temporary",
            "another schema",
        ),
    ],
)
def test_errors_have_sqlstate_and_hint(sql, call, kind, cause, hint):
    fill_table(sql, POSITIONS)
    with pytest.raises(kind) as caught:
        sql.execute(f"SELECT {call}")
    assert caught.value.diag.message_primary.startswith(cause)
    assert hint in caught.value.diag.message_hint


def test_warnings_are_sent_as_sql_warnings(sql):
    fill_table(sql, POSITIONS)
    notices = []
    sql.add_notice_handler(
        handler := lambda notice: notices.append((notice.severity, notice.message_primary))
    )
    (warning,) = fetch_value(sql, "SELECT dbscan_cluster('t', eps => '0.1m')")["warnings"]
    sql.remove_notice_handler(handler)
    assert notices == [("WARNING", warning)]
    assert "a lower min_points" in warning


def test_every_option_is_an_argument_that_needs_no_quotes_and_every_function_has_a_comment(sql):
    names = fetch_value(sql, "SELECT proargnames FROM pg_proc WHERE proname = 'dbscan_cluster'")
    assert set(map(get_argument_name, get_declared_options())) - set(names) == {"scheduler"}
    from_clause = "FROM pg_proc WHERE proname ~ '^_?dbscan_'"
    reserved_query = (
        "SELECT word FROM pg_get_keywords() WHERE catcode IN ('R', 'C') "
        f"AND word IN (SELECT unnest(proargnames) {from_clause})"
    )
    assert sql.execute(reserved_query).fetchall() == []
    assert fetch_value(sql, f"SELECT bool_and(obj_description(oid, 'pg_proc') IS NOT NULL) {from_clause}")


def test_extension_runs_in_latin1_and_a_quoted_schema(server, database_on):
    with (
        database_on(server, "template0", clauses="ENCODING LATIN1 LOCALE 'C' LOCALE_PROVIDER libc") as url,
        psycopg.connect(url) as conn,
    ):
        conn.execute('CREATE SCHEMA "Odd é"; CREATE EXTENSION dbscan_db SCHEMA "Odd é" CASCADE')
        fill_table(conn, POSITIONS, kind='"Odd é".geometry', table="été")
        where = "length('é''\\' || $$ü$$ || E'\\nß') = 6 AND id IN (SELECT id FROM éTé) -- ÿ"
        conn.execute(
            f"""SELECT "Odd é".dbscan_cluster('été', {NEAR}, column_name => 'où', where_sql => $w${where}$w$)"""
        )
        assert read_column(conn, "où", "été") == OLD


def test_confidence_comes_from_dbscan_cluster(sql):
    fill_random_table(sql, 0)
    options = {"eps": "3m", "accuracy": "w", "simulations": 5}
    sql.execute(f"SELECT dbscan_cluster('t', {format_arguments(options)})")
    expected = dbscan_db.labels("SELECT * FROM t ORDER BY id", db=sql, **options).confidence
    assert read_column(sql, "confidence") == [*expected[:-1], None]
    with pytest.raises(psycopg.Error, match="returns no confidence"):
        fetch_labels(sql, **options)

"""An argument's meaning does not depend on its position, its collation or the session's settings."""

import psycopg
import pytest
from live import OLD, POSITIONS, fetch_value
from oracle import fill_table, read_column
from psycopg import errors

QUERY = "'SELECT id, geom FROM t'"
# Each pair of rows is 12.3 m apart, and the pairs are far from each other.
PAIRS = [0, 12.3, 100, 112.3, 200]
PAIR_LABELS = [1, 1, 2, 2, None]


def fetch_labels(conn, arguments):
    return read_column(conn, table=f"dbscan_labels({arguments})")


@pytest.mark.parametrize(
    "arguments",
    [
        f"{QUERY}, 13, 2",
        f"{QUERY}, 12.5, 2",
        f"{QUERY}, '13m', 2",
        f"{QUERY}, '13', '2'",
        f"{QUERY}, 13, '2'",
        f"{QUERY}, '13m', min_points => '2'",
        f"{QUERY}, 13::int8, 2::int8",
        f"{QUERY}, 13::real, 2::int2",
        f"{QUERY}, '13m'::text, 2",
        f"{QUERY}::text, '13m', 2",
        f"{QUERY}::varchar, '13m'::varchar, 2",
        f"{QUERY}::varchar, '13m'::text, 2::int8",
        f"{QUERY}, 13, min_points => 2",
        f"{QUERY}, '13m', min_points => 2, no_borders => true",
        f"min_points => 2, eps => 13, query => {QUERY}",
    ],
)
def test_labels_take_eps_and_min_points_by_position(sql, arguments):
    fill_table(sql, PAIRS)
    assert fetch_labels(sql, arguments) == PAIR_LABELS


@pytest.mark.parametrize("eps", [100, 100.0, "100m"])
def test_eps_alone_by_position_and_as_a_bound_value(sql, eps):
    fill_table(sql, PAIRS)
    assert fetch_labels(sql, f"{QUERY}, {psycopg.sql.quote(eps)}") == [1] * 5
    rows = sql.execute("SELECT cluster_id FROM dbscan_labels(%s, %s, %s)", ["TABLE t", eps, 2])
    assert rows.fetchall() == [(1,)] * 5


@pytest.mark.parametrize("eps", ["13", "12.5", "'13m'"])
def test_other_functions_take_arguments_by_position(sql, eps):
    fill_table(sql, PAIRS)
    sql.execute(
        f"SELECT dbscan_cluster('t', {eps}, 2), dbscan_hotspots('t', {eps}, 2, into_table => 'spots')"
    )
    assert read_column(sql) == PAIR_LABELS
    assert sql.execute("SELECT size FROM spots").fetchall() == [(2,), (2,)]
    expected = sql.execute("SELECT * FROM dbscan_suggest('t', min_points => 2)").fetchall()
    assert sql.execute("SELECT * FROM dbscan_suggest('t', 2)").fetchall() == expected


@pytest.mark.parametrize(
    "arguments",
    [
        "key_type => {}, eps => '13m', min_points => 2",
        "key_type => {}, min_points => 2, eps => 13",
        "{}, eps => '13m', min_points => 2",
        "{}, eps => 13, min_points => 2",
        "'13m', 2, key_type => {}",
        "'13m', '2', key_type => {}",
        "13, 2, key_type => {}, no_borders => true",
        "13, key_type => {}, min_points => 2",
    ],
)
def test_key_type_combines_with_named_and_positional_arguments(sql, arguments):
    fill_table(sql, PAIRS)
    keys = {"uuid": "lpad(id::text, 32, '0')::uuid", "text": "'k' || id", "date": "date '2024-01-01' + id"}
    for key_type, key in keys.items():
        call = f"dbscan_labels($$SELECT {key}, geom FROM t$$, {arguments.format(f'NULL::{key_type}')})"
        rows = sql.execute(f"SELECT pg_typeof(id)::text, cluster_id FROM {call} ORDER BY id").fetchall()
        assert rows == [(key_type, label) for label in PAIR_LABELS]


@pytest.mark.parametrize("arguments", ["13, 2.0", "13, eps => 2", "interval '1 day', no_borders => true"])
def test_a_value_is_never_taken_as_the_key_type(sql, arguments):
    fill_table(sql, PAIRS)
    with pytest.raises((errors.InvalidParameterValue, errors.AmbiguousFunction), match="dbscan_labels"):
        fetch_labels(sql, f"{QUERY}, {arguments}")


@pytest.mark.parametrize(
    ("column_type", "names", "predicate"),
    [
        ("text COLLATE own.ignore_case", ["cafe", "CAFE", "Cafe"], "a.name = b.name"),
        ("text[] COLLATE own.ignore_case", ["{cafe}", "{CAFE}", "{Cafe}"], "a.name = b.name"),
        ('text COLLATE "und-x-icu"', ["cafe", "CAFE", "Cafe"], "a.name < 'D' AND b.name < 'D'"),
        ("char(5)", ["cafe", "cafe", "cafe"], "a.name LIKE 'cafe_'"),
    ],
)
def test_a_predicate_sees_values_with_their_collations(sql, column_type, names, predicate):
    sql.execute("CREATE SCHEMA own")
    sql.execute(
        "CREATE COLLATION own.ignore_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
    )
    fill_table(sql, [0, 1, 2], name=(column_type, names))
    assert fetch_labels(sql, f"'TABLE t', 5, 2, predicate => $${predicate}$$") == [1, 1, 1]
    sql.execute(f"SELECT dbscan_cluster('t', 5, 2, predicate => $${predicate}$$)")
    assert read_column(sql) == [1, 1, 1]


def test_a_predicate_is_evaluated_only_on_pairs_within_eps(sql):
    fill_table(sql, range(600), k=("int", [index // 200 for index in range(600)]))
    # The division fails for any pair that is more than eps apart.
    predicate = "a.k = b.k AND 1 / (abs(a.id - b.id) <= 1)::int = 1"
    assert (
        fetch_labels(sql, f"'TABLE t', 1, 2, predicate => '{predicate}'") == [1] * 200 + [2] * 200 + [3] * 200
    )


@pytest.mark.parametrize(
    "setting",
    [
        "extra_float_digits = -15",
        "array_nulls = off",
        "standard_conforming_strings = off",
        "DateStyle = 'German, DMY'",
        "IntervalStyle = sql_standard",
        "bytea_output = escape",
        "transform_null_equals = on",
        "quote_all_identifiers = on",
        "TimeZone = 'Asia/Kolkata'",
        "xmloption = document",
    ],
)
def test_no_session_setting_changes_a_result(sql, setting):
    fill_table(sql, PAIRS, note=("text", [None] * 5), seen=("timestamptz", ["2024-01-13 12:00Z"] * 5))
    sql.execute(r"ALTER TABLE t ADD path text DEFAULT 'a\b', ADD span interval DEFAULT '-1 day 2 hours'")
    sql.execute(r"ALTER TABLE t ADD data bytea DEFAULT '\x00ff5c'")
    condition = r"$$a.note IS NULL AND a.path = 'a\b' AND a.data = b.data AND a.span = '-1 day 2 hours'$$"
    arguments = f"12.3456::float8, 2, predicate => {condition}, time_column => 'seen', time_eps => '1h'"
    suggest = "SELECT * FROM dbscan_suggest('t', 2)"
    expected_trials = sql.execute(suggest, binary=True).fetchall()
    sql.execute(f"SET LOCAL {setting}")
    show = f"SHOW {setting.split()[0]}"
    setting_value = fetch_value(sql, show)

    assert fetch_labels(sql, f"'TABLE t', {arguments}") == PAIR_LABELS
    sql.execute(f"SELECT dbscan_cluster('t', {arguments}, summary => 's')")
    assert read_column(sql) == PAIR_LABELS
    assert (
        sql.execute("SELECT size, round(width::numeric, 6)::text FROM s").fetchall() == [(2, "12.300000")] * 2
    )
    assert sql.execute(suggest, binary=True).fetchall() == expected_trials
    assert fetch_value(sql, show) == setting_value


@pytest.mark.parametrize(
    ("encoding", "key_type", "keys"),
    [
        ("LATIN1", "text", [f"Zürich-{index}" for index in range(6)] + ['Ã© "\\']),
        ("SQL_ASCII", "text", [f"Zürich-{index}" for index in range(7)]),
        ("UTF8", "text", ["1", "NULL", "Zürich", "é", "ü", "東", "東京"]),
        *(
            ("UTF8", key_type, ["-infinity", "0044-03-15 BC", "1999-12-31 23:59:59.000001", *later_times])
            for key_type in ("date", "timestamp", "timestamptz")
            for later_times in [("2024-01-13 01:02:03", "2024-07-01", "12000-01-01", "infinity")]
        ),
    ],
)
def test_non_ascii_and_time_keys_round_trip_under_repeatable_read(
    server, database_on, encoding, key_type, keys
):
    options = f"ENCODING {encoding} LOCALE 'C' LOCALE_PROVIDER libc"
    with database_on(server, "template0", clauses=options) as url:
        with psycopg.connect(url, client_encoding="UTF8") as conn:
            conn.execute("CREATE EXTENSION dbscan_db CASCADE")
            fill_table(conn, POSITIONS, table="été", key=(key_type, keys))
            conn.execute("ALTER TABLE été DROP CONSTRAINT été_pkey, ADD PRIMARY KEY (key)")
        with psycopg.connect(url, client_encoding=encoding, options="-c TimeZone=Asia/Kolkata") as conn:
            conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            call = "SELECT dbscan_cluster('été', 1, 2, column_name => 'où', summary => 'résumé') -> 'written'"
            call = call.encode("latin1" if encoding == "LATIN1" else "utf8")
            assert [fetch_value(conn, call), fetch_value(conn, call)] == [6, 0]
        with psycopg.connect(url, client_encoding="UTF8") as conn:
            assert read_column(conn, "où", "été") == OLD
            assert fetch_value(conn, "SELECT count(*) FROM résumé JOIN été ON key = center_key") == 2


@pytest.mark.parametrize("source", ["public.t", "SELECT geom FROM public.t"])
def test_suggest_runs_in_a_materialized_view(sql, source):
    fill_table(sql, POSITIONS)
    query = f"SELECT * FROM dbscan_suggest('{source}', 2, where_sql => 'geom IS NOT NULL')"
    sql.execute(f"CREATE MATERIALIZED VIEW trials AS {query}; REFRESH MATERIALIZED VIEW trials")
    assert sql.execute("TABLE trials").fetchall() == sql.execute(query).fetchall() != []

"""Keys, views and filters that are read in place, and rows that reach the server's limits."""

import random
import uuid
from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import (
    STRATEGIES,
    cluster_table,
    compute_expected_labels,
    fill_table,
    get_cluster_members,
    limit_tile_rows,
    make_square,
    read_column,
)

import dbscan_db
from dbscan_db import InputError, jobs
from dbscan_db.postgis.connect.transport import PsycopgTransport
from dbscan_db.postgis.read import keys, snapshot
from dbscan_db.postgis.read.range_queries import RangeQueries

WITHIN_SQL, DISTANCE_SQL = "ST_DWithin(a.geom, b.geom, 1)", "ST_Distance(a.geom, b.geom)"


@pytest.fixture
def round_trips(monkeypatch):
    """The statements of each round trip."""
    recorded_statements = []

    def record_calls(name, to_text):
        method = getattr(PsycopgTransport, name)

        def record_call(self, statements, *args, **kwargs):
            recorded_statements.append(to_text(statements))
            return method(self, statements, *args, **kwargs)

        monkeypatch.setattr(PsycopgTransport, name, record_call)

    record_calls("run_statements", lambda statements: "; ".join(query.as_string() for query, _ in statements))
    record_calls("run_script", lambda statements: "; ".join(query.as_string() for query in statements))
    record_calls("open_copy", lambda statement: statement.as_string())
    return recorded_statements


def count_copies(round_trips):
    return sum('TABLE "pg_temp"."dbscan_db_rows' in statements for statements in round_trips)


def make_lattice_points(rng, count=150):
    return [None if rng.random() < 0.05 else (rng.randint(0, 13), rng.randint(0, 13)) for _ in range(count)]


def make_random_text(rng):
    return rng.choice(["", "a shared beginning, "]) + "".join(rng.choices("aB é'\\\"字", k=rng.randint(0, 9)))


KEY_GENERATORS = {
    "uuid": lambda rng: uuid.UUID(bytes=bytes(rng.choices([0, 128, 255], k=16))),
    "text": make_random_text,
    "varchar(40)": make_random_text,
    "int2": lambda rng: rng.randint(-3, 3),
    "date": lambda rng: date(2000, 1, 1) + timedelta(rng.randint(-400, 400)),
    "timestamp": lambda rng: datetime(2000, 1, 1) + timedelta(hours=rng.randint(-400, 400)),
}


BYTE_STRINGS = st.builds(
    bytes.__add__, st.sampled_from([b"", b"a shared beginning"]), st.sampled_from([b"", b"a", b"\xff"])
)
INTEGERS = st.sampled_from([-(2**63), -256, -1, 0, 1, 255, 2**63 - 1])


@given(st.lists(st.tuples(BYTE_STRINGS, INTEGERS, BYTE_STRINGS), max_size=40))
def test_key_ranking_and_encoding_match_python(rows):
    first, numbers, last = ([row[k] for row in rows] for k in range(3))
    first, last = (
        keys._decode_strings(b"".join(value_bytes + b"\0" for value_bytes in strings))
        for strings in (first, last)
    )
    columns, distinct = [first, np.array(numbers, ">i8"), last], sorted(set(rows))
    ranks, indices = keys._rank_keys(columns)
    assert [distinct[rank] for rank in ranks] == rows
    assert [rows[index] for index in indices] == distinct

    fields = [(a, number.to_bytes(8, signed=True), b) for a, number, b in rows]
    expected = [b"".join(len(value).to_bytes(4) + value for value in row) for row in fields]
    encoded, ends = keys._encode_keys(columns, ["text", "int8", "text"])
    assert (encoded.tobytes(), [*np.diff(ends, prepend=0)]) == (b"".join(expected), [*map(len, expected)])


@pytest.mark.parametrize(
    "types", [["uuid"], ["text"], ["date"], ["int2", "varchar(40)"], ["text", "timestamp", "uuid"]], ids=str
)
@pytest.mark.parametrize("batch", [40, 20_000])
def test_keys_are_ranked_as_the_server_sorts_them(db, module_url, round_trips, monkeypatch, types, batch):
    monkeypatch.setattr("dbscan_db.postgis.write.copy_in.BATCH_ROWS", batch)
    rng = random.Random(str(types))
    rows = [*dict.fromkeys(tuple(KEY_GENERATORS[kind](rng) for kind in types) for _ in range(400))][:150]
    columns = {f"k{k}": (kind, [key[k] for key in rows]) for k, kind in enumerate(types)}
    fill_table(db, make_lattice_points(rng), kind="geometry(Point, 32632)", **columns)
    db.execute(f"CREATE UNIQUE INDEX ON t ({', '.join(columns)}); DROP TABLE IF EXISTS o")
    order = ", ".join(
        name + (' COLLATE "C"' if KEY_GENERATORS[kind] is make_random_text else "")
        for name, (kind, _) in columns.items()
    )
    options = {"eps": 1, "min_points": 3, "key": [*columns], "predicate": "a.id > 0", "workers": 2}

    def cluster_both_outputs(**kwargs):
        results = [
            dbscan_db.cluster(module_url, "t", **options, **kwargs, **out) for out in ({}, {"into": "o"})
        ]
        joined = f"SELECT id, o.cluster_id, role FROM t FULL JOIN o USING ({', '.join(columns)}) ORDER BY id"
        stored = {key: (cluster, role) for key, cluster, role in db.execute(joined) if role}
        assert read_column(db) == [stored.get(key, [None])[0] for key in read_column(db, "id")]
        return results, stored

    assert cluster_both_outputs()[1] == compute_expected_labels(
        db, WITHIN_SQL, DISTANCE_SQL, min_points=3, key=order
    )
    assert [result.written for result in cluster_both_outputs()[0]] == [0, 0]
    db.execute("DELETE FROM t WHERE id % 7 = 0")
    expected = compute_expected_labels(
        db, WITHIN_SQL, DISTANCE_SQL, min_points=3, key=order, where="id % 5 > 0"
    )
    stored = cluster_both_outputs(where="id % 5 > 0", overwrite=True)[1]
    assert stored.keys() == expected.keys()
    assert sorted(map(sorted, get_cluster_members(stored))) == sorted(
        map(sorted, get_cluster_members(expected))
    )
    assert not count_copies(round_trips)


@pytest.mark.parametrize(
    ("select", "where", "copied"),
    [
        ("* FROM t", None, False),
        ("t.* FROM t JOIN t other USING (id)", "id < 100 AND now() > '2000-01-01'", False),
        ("repeat('x', 200) || id AS long, * FROM t", None, True),
        ("* FROM t", "random() < 2", True),
        ("* FROM t", "statement_timestamp() > '2000-01-01'", True),
        ("* FROM t WHERE clock_timestamp() > '2000-01-01'", None, True),
        ("* FROM t LIMIT 1000", None, True),
        ("row_number() OVER (ORDER BY id) AS id, geom FROM t", None, True),
    ],
)
def test_rows_are_copied_only_if_reads_are_not_repeatable(db, round_trips, select, where, copied):
    fill_table(db, make_lattice_points(random.Random(0)))
    db.execute(f"CREATE VIEW v AS SELECT {select}")
    key = "long" if "long" in select else "id"
    expected = compute_expected_labels(
        db,
        WITHIN_SQL,
        DISTANCE_SQL,
        min_points=3,
        table="v",
        key=key + (' COLLATE "C"' if key == "long" else ""),
        where=where or "true",
    )
    actual = cluster_table(db, table="v", key=key, eps=1, min_points=3, where=where)
    assert (actual, bool(count_copies(round_trips))) == (expected, copied)


@pytest.mark.parametrize("output", [{}, {"into": "labels"}], ids=["column", "table"])
@pytest.mark.parametrize("key", ["int", "uuid"])
@pytest.mark.parametrize(("srid", "side"), [(4326, 1 / 9), (32632, 12_000)])
def test_a_small_run_takes_few_round_trips(conn, url, round_trips, output, key, srid, side):
    rng = random.Random(0)
    points = [(rng.random() * side, rng.random() * side) for _ in range(1000)]
    fill_table(conn, points, srid, kind=f"geometry(Point, {srid})")
    conn.execute(f"ALTER TABLE t ALTER id TYPE {key} USING {'id' if key == 'int' else 'md5(id::text)::uuid'}")
    for eps in ("300m", "300m", "350m"):
        round_trips.clear()
        assert dbscan_db.cluster(url, "t", eps=eps, **output).clusters
        assert len(round_trips) + 1 <= 12, "\n\n".join(round_trips)  # one more to connect


def test_packed_values_are_split_at_the_server_limit(conn, url, monkeypatch):
    rng = random.Random(1)
    shapes = [make_square(rng.randint(0, 40), rng.randint(0, 40)) for _ in range(500)]
    fill_table(
        conn,
        shapes,
        name=("text", [f"row {k}" for k in range(500)]),
        team=("int", [k % 2 for k in range(500)]),
    )
    runs = [{"strategy": strategy} for strategy in STRATEGIES] + [{"key": "name", "group_by": "team"}]
    expected = [cluster_table(conn, eps=1, **options) for options in runs]
    # Shadow the built-in aggregate with one whose limit is 1,000 bytes.
    conn.execute(
        """CREATE FUNCTION joined(so_far bytea, more bytea, _ bytea) RETURNS bytea LANGUAGE plpgsql AS $$ BEGIN
            IF length(so_far) + length(more) > 1000 THEN RAISE program_limit_exceeded; END IF;
            RETURN coalesce(so_far || more, so_far, more);
        END $$;
        CREATE AGGREGATE string_agg(bytea, bytea) (sfunc = joined, stype = bytea);
        SET search_path = public, pg_catalog"""
    )
    monkeypatch.setattr("dbscan_db.postgis.packed.PART_BYTES", 800)
    monkeypatch.setattr(snapshot, "_SAMPLE_ROWS", 0)
    for options, expected_labels in zip(runs, expected, strict=True):
        assert cluster_table(conn, eps=1, **options) == expected_labels
        assert dbscan_db.cluster(conn, "t", into="labels", eps=1, **options).written == 0


def test_long_filter_is_accepted(db, module_url):
    rng = random.Random(0)
    fill_table(db, range(20), kind="geometry(Point, 32632)")
    where = f"id IN (1, 2, {', '.join(str(rng.randint(99, 2**31)) for _ in range(5000))})"
    assert get_cluster_members(
        cluster_table(db, module_url, eps=1, min_points=2, where=where, workers=2)
    ) == [{1, 2}]


def test_a_filter_on_a_name_with_capitals_says_to_quote_it(db):
    fill_table(db, [0], **{'"TYPE"': ("text", ["x"])})
    with pytest.raises(InputError, match='write "TYPE"'):
        dbscan_db.cluster(db, "t", eps=1, where="TYPE = 'x'")


@pytest.mark.parametrize(("time_eps", "expected_members"), [("36min", {1, 2}), ("40000d", {1, 2, 3})])
def test_time_eps_beyond_32_bits_of_microseconds(db, time_eps, expected_members):
    times = [datetime(2000, 1, 1, 0, 0), datetime(2000, 1, 1, 0, 36), datetime(2090, 1, 1)]
    fill_table(db, [0, 0, 0], at=("timestamp", times))
    assert get_cluster_members(
        cluster_table(db, eps=1, min_points=2, time="at", time_eps=time_eps, strategy="index")
    ) == [expected_members]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "shape", [tuple, lambda point: make_square(*point, 0.0001)], ids=["points", "shapes"]
)
def test_longitudes_up_to_360_are_accepted(db, module_url, strategy, shape):
    points = [(359.9995, 1), (0.0005, 1), (180.0005, 2), (-180, 2), (200, 3), (-160.001, 3), (300, 4)]
    fill_table(db, [*map(shape, points), None], 4326)
    options = {"eps": "150m", "min_points": 2, "strategy": strategy, "workers": 2}
    assert get_cluster_members(
        cluster_table(db, module_url, summary=f"s_{strategy}", overwrite=True, **options)
    ) == [
        {1, 2},
        {3, 4},
        {5, 6},
    ]
    assert [round(row["center"].x) for row in dbscan_db.summary(db, f"s_{strategy}")][::2] == [0, -160]
    with limit_tile_rows(3):
        assert get_cluster_members(cluster_table(db, module_url, **options)) == [{1, 2}, {3, 4}, {5, 6}]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_geography_in_grads_is_measured_in_meters(db, strategy):
    fill_table(
        db, [(0, 0), (0, 0.001), (0, 0.0021)], 4807, kind="geography(Point, 4807)"
    )  # 99.5 m and 109.5 m apart
    assert get_cluster_members(cluster_table(db, eps="105m", min_points=2, strategy=strategy)) == [{1, 2}]


@pytest.mark.parametrize("kind", ["geometry(MultiPoint, 32632)", "geometry", "geography(MultiPoint, 4326)"])
def test_multipoints_of_one_point_are_points(db, kind):
    srid = 4326 if "4326" in kind else 32632
    shapes = [f"MULTIPOINT({x / 100} 0)" for x in (0, 1, 2, 3, 50, 51, 52, 53)]
    fill_table(db, [*shapes, "MULTIPOINT EMPTY"], srid, kind=kind)
    fill_table(db, shapes[::7], srid, kind=kind, table="new")
    options = {"method": "hdbscan", "min_cluster_size": 3}
    actual = cluster_table(db, summary="s", overwrite=True, **options)
    assert (get_cluster_members(actual), actual[9]) == ([{1, 2, 3, 4}, {5, 6, 7, 8}], (None, "skipped"))
    dbscan_db.predict(db, "t", "new", into="labels")
    assert read_column(db, table="new") == [1, 2]
    db.execute(f"UPDATE t SET geom = 'SRID={srid};MULTIPOINT(0 0, 1 1)' WHERE id = 1")
    with pytest.raises(InputError, match="single points"):
        cluster_table(db, **options)


@pytest.fixture
def execute_before_snapshot(db, monkeypatch):
    def register_statement(sql):
        def execute_and_open_snapshot(*arguments, **options):
            with db.connect(db.info.dsn, password=db.info.password) as other:
                other.execute(sql)
            return snapshot.open_snapshot(*arguments, **options)

        monkeypatch.setattr("dbscan_db.clustering.pipeline.open_snapshot", execute_and_open_snapshot)

    return register_statement


def test_features_are_standardized_in_the_snapshot(db, execute_before_snapshot):
    fill_table(db, [0] * 4, f=("int", [0, 1, 10, 11]))
    execute_before_snapshot("UPDATE t SET f = f * 1000")
    assert get_cluster_members(cluster_table(db, features="f", standardize=True, eps=0.5, min_points=2)) == [
        {1, 2},
        {3, 4},
    ]


def test_polygon_inserted_before_the_snapshot_is_detected(db, execute_before_snapshot):
    fill_table(db, [0, 1])
    execute_before_snapshot(f"INSERT INTO t VALUES (3, 'SRID=32632;{make_square(0, 0)}')")
    with pytest.raises(InputError, match="id = 3 is not a point"):
        cluster_table(db, eps=1)


@pytest.mark.parametrize(
    ("predicate", "is_prefiltered"),
    [
        ("a.k = b.k", True),
        ('b."Name" = a."Name" AND a.id + b.id <> 45', True),
        ("a.k = b.k OR a.id < 4 AND b.id < 4", False),
        ("(a.k = b.k) = (a.id > 9)", False),
        ("a.id % 7 = b.k", False),
    ],
)
@pytest.mark.parametrize("source", ["t", "v"])
def test_equality_predicate_prefilters_candidate_pairs(db, monkeypatch, predicate, is_prefiltered, source):
    numbers = [Decimal(f"{k % 20}.{'0' * (k % 3)}") if k % 50 else None for k in range(200)]
    names = {'"Name"': ("varchar(9)", [f"n{k % 20}" for k in range(200)])}
    fill_table(db, [k / 1000 for k in range(200)], k=("numeric", numbers), **names)
    db.execute("CREATE VIEW v AS TABLE t")
    verified_seeds, verify_pairs = [], RangeQueries.verify_pairs
    monkeypatch.setattr(
        RangeQueries,
        "verify_pairs",
        lambda self, a, b, **kwargs: verified_seeds.extend(a) or verify_pairs(self, a, b, **kwargs),
    )
    symmetric_predicate = f"({predicate}) AND (SELECT {predicate} FROM (SELECT a.*) b, (SELECT b.*) a)"
    actual = cluster_table(db, table=source, key="id", eps=1, min_points=3, predicate=predicate)
    assert actual == compute_expected_labels(db, symmetric_predicate, DISTANCE_SQL, min_points=3)
    assert (len(verified_seeds) < 5000) == is_prefiltered


def test_a_job_finds_neighbors_past_180(conn):
    fill_table(conn, [(200, 0), (10, 0)], 4326, kind="geometry(Point, 4326)")
    jobs.add(conn, "j", "t", incremental=True, eps="150m", min_points=2)
    jobs.run(conn, "j")
    conn.execute("INSERT INTO t VALUES (3, 'SRID=4326;POINT(-160.001 0)')")
    jobs.run(conn, "j")
    assert read_column(conn) == [1, None, 1]


def test_deleting_all_text_keyed_rows_empties_the_label_table(db):
    fill_table(db, [0, 0], name=("text", ["", "b"]))
    options = {"key": "name", "eps": 1, "min_points": 2, "into": "by_name"}
    assert dbscan_db.cluster(db, "t", **options).written == 2
    db.execute("DELETE FROM t")
    assert dbscan_db.cluster(db, "t", **options).written == 2
    assert not db.execute("TABLE by_name").fetchall()

"""Random edits, each followed by a repair whose labels, roles, ids and events must equal those of a full run."""

import random
import threading
from datetime import date, timedelta

import psycopg
import pytest
from oracle import compute_expected_labels, get_cluster_members, limit_tile_rows, make_square

import dbscan_db
from dbscan_db import jobs
from dbscan_db.jobs.incremental import plan, region, repair, tracking

DISTANCE = "ST_Distance(a.geom, b.geom)"


@pytest.fixture(params=range(2))
def rng(request, db, monkeypatch):
    """A seeded generator and an empty database. Odd seeds recount cores in memory however few they are."""
    monkeypatch.setattr(region, "MIN_BUDGET_MICROSECONDS", 10**7)
    monkeypatch.setattr(tracking, "MAX_REFRESH_FRACTION", 10)
    if request.param % 2:
        monkeypatch.setattr(repair, "MIN_CORES_FOR_RECOUNT", 1)
    for job in jobs.list(db):
        jobs.remove(db, job.name)
    db.execute("DROP TABLE IF EXISTS t, job_labels, reference_labels, job_summary, reference_summary")
    return random.Random(request.node.name)


class TrackedTable:
    """A table with an incremental job, and a reference output that plain full runs write."""

    def __init__(
        self,
        db,
        rng,
        shape,
        count,
        *,
        kind="geometry(Point,32632)",
        key=None,
        partitioned=False,
        into=None,
        **options,
    ):
        self.db, self.rng, self.shape, self.serial = db, rng, shape, 0
        self.key_type, self.new_key = key or ("int", lambda k: k)
        self.srid = int(kind.split(",")[1][:-1])
        db.execute(
            f"CREATE TABLE t (id {self.key_type}, part int, geom {kind}, day date, team text, mass float8, "
            "heavy bool GENERATED ALWAYS AS (mass > 0.15) STORED, "
            f"PRIMARY KEY ({'id, part' if partitioned else 'id'})) {'PARTITION BY LIST (part)' if partitioned else ''}"
        )
        for part in range(2 if partitioned else 0):
            db.execute(f"CREATE TABLE t{part} PARTITION OF t FOR VALUES IN ({part})")
        db.execute("CREATE INDEX ON t USING gist (geom)")
        if "4326" in kind and "Point" not in kind:
            db.execute("CREATE INDEX ON t USING gist ((geom::geography))")
        if "3857" in kind:
            db.execute("CREATE INDEX ON t USING gist ((ST_Transform(geom, 4326)::geography))")
        self.insert_rows(db, count)
        self.into = rng.random() < 0.4 if into is None else into
        # In a column, a label would follow its row to a new key, and a full run would take it for the earlier one.
        self.rekeys = self.into or not partitioned
        self.job_options, self.reference_options = (
            options | ({"into": name} if self.into else {"column": name, "role_column": f"{name}_role"})
            for name in ("job_labels", "reference_labels")
        )
        if rng.random() < 0.3:
            self.job_options["summary"], self.reference_options["summary"] = (
                "job_summary",
                "reference_summary",
            )
            self.job_options["match"] = self.reference_options["match"] = "rows"
        dbscan_db.cluster(db, "t", **self.reference_options)
        jobs.add(db, "j", "t", incremental=True, **self.job_options)
        jobs.run(db, "j")

    def generate_values(self):
        rng = self.rng
        shape = None if rng.random() < 0.03 else f"SRID={self.srid};{self.shape()}"
        day = None if rng.random() < 0.03 else date(2024, 1, 1) + timedelta(rng.randint(0, 3))
        return (
            rng.randint(0, 1),
            shape,
            day,
            rng.choice(["a", "a", None]),
            rng.choice([None, 0, *[0.1, 0.2, 0.7] * 4]),
        )

    def insert_rows(self, conn, count):
        with conn.cursor().copy("COPY t (id, part, geom, day, team, mass) FROM STDIN") as copy:
            for _ in range(count):
                self.serial += 1
                copy.write_row([self.new_key(self.serial), *self.generate_values()])

    def apply_random_edits(self, conn):
        rng, keys = self.rng, [key for (key,) in conn.execute("SELECT id FROM t ORDER BY id")]
        actions = ["insert", "insert", "delete", "delete", "move", "alter", "rekey"]
        actions += ["merge"] * 2 if conn.info.server_version >= 150000 else []
        for _ in range(rng.choice([1, 2, 6, 20])):
            action, key = rng.choice(actions), rng.choice(keys)
            if action == "insert":
                self.insert_rows(conn, 1)
            elif action == "delete":
                conn.execute("DELETE FROM t WHERE id = %s", [key])
            elif action == "move":
                conn.execute("UPDATE t SET geom = %s WHERE id = %s", [self.generate_values()[1], key])
            elif action == "alter":
                conn.execute(
                    "UPDATE t SET (day, team, mass) = (%s, %s, %s) WHERE id = %s",
                    [*self.generate_values()[2:], key],
                )
            elif action == "merge":
                self.run_merge(conn, rng.sample(keys, 3))
            elif self.into:  # in a column, the label would follow the row to its new key
                self.serial += 1
                conn.execute(
                    "UPDATE t SET id = %s, part = 1 - part WHERE id = %s", [self.new_key(self.serial), key]
                )

    def run_merge(self, conn, keys):
        """Run a MERGE with random clauses on `keys` and one new key."""
        rng, self.serial = self.rng, self.serial + 1
        values = [(key, *self.generate_values()) for key in [*keys, self.new_key(self.serial)]]
        # A row that is deleted and put back has lost its label in a column, where only a repair would remember it.
        deleted_keys = set(keys) - {key for (key,) in conn.execute("SELECT id FROM t")}
        rows = [row for row in values if self.into or row[0] not in deleted_keys]
        casts = f"%s::{self.key_type}, %s::int, %s::geometry, %s::date, %s::text, %s::float8"
        moving = ", part = 1 - t.part" if self.rekeys else ""
        clauses = [
            "WHEN MATCHED AND s.part = 0 AND s.team IS NULL THEN DELETE",
            "WHEN MATCHED AND s.mass = 0.1 THEN DO NOTHING",
            f"WHEN MATCHED AND s.part = 0 THEN UPDATE SET mass = s.mass{moving}",
            f"WHEN MATCHED THEN UPDATE SET geom = s.geom{rng.choice([moving, ''])}",
            "WHEN NOT MATCHED THEN INSERT (id, part, geom, day, team, mass) VALUES (s.*)",
        ]
        if conn.info.server_version >= 170000:
            action = rng.choice(["DELETE", f"UPDATE SET team = 'a'{moving}"])
            clauses.append(
                f"WHEN NOT MATCHED BY SOURCE AND md5(t.id || '{self.serial}') < '04' THEN {action}"
            )
        clause_indices = sorted(rng.sample(range(len(clauses)), rng.randint(1, len(clauses))))
        conn.execute(
            f"MERGE INTO t USING (VALUES {', '.join([f'({casts})'] * len(rows))}) s (id, part, geom, day, team, mass) "
            f"ON t.id = s.id {' '.join(clauses[k] for k in clause_indices)}",
            [value for row in rows for value in row],
        )

    def read_labels(self, name):
        query = (
            f"SELECT id, cluster_id, role FROM {name}"
            if self.into
            else f"SELECT id, {name}, {name}_role FROM t"
        )
        return {key: (label, role) for key, label, role in self.db.execute(query)}

    def assert_runs_match(self, repaired=True, full=False):
        """Run the job and a plain clustering, and compare their labels, counts, events and summaries."""
        actual = jobs.run(self.db, "j", full=full)
        expected = dbscan_db.cluster(self.db, "t", **self.reference_options)
        assert (actual.strategy == "incremental") == repaired, actual.why_full
        assert self.read_labels("job_labels") == self.read_labels("reference_labels")
        for name in ("rows", "clusters", "core", "border", "noise", "skipped", "written"):
            assert getattr(actual, name) == getattr(expected, name), name
        for name in ("born", "merged", "split"):
            assert getattr(actual.events, name) == getattr(expected.events, name), name
        assert set(actual.events.gone) >= set(expected.events.gone)  # a deleted row takes its label with it
        if "summary" in self.job_options:
            first, second = (
                self.db.execute(f"SELECT s::text FROM {n}_summary s ORDER BY 1").fetchall()
                for n in ("job", "reference")
            )
            assert first == second

    def run_edit_cycles(self, steps=8):
        for step in range(steps):
            self.apply_random_edits(self.db)
            if step == 1:  # a full run in between brings the state up to date
                self.assert_runs_match(repaired=False, full=True)
                self.apply_random_edits(self.db)
            self.assert_runs_match()


def generate_options(rng):
    return {
        "min_points": rng.randint(1, 5),
        "no_borders": rng.random() < 0.15,
        "min_cluster_size": rng.choice([None, None, 4, 9]),
    }


def make_lattice_sampler(rng, width, height):
    return lambda: f"POINT({rng.randint(0, width)} {rng.randint(0, height)})"


@pytest.mark.parametrize("width, height, count", [(11, 11, 130), (60, 0, 110), (30, 2, 100)])
def test_repair_of_points_matches_full_run_and_oracle(db, rng, width, height, count):
    eps, options = rng.choice([1, 1, 1.5, 2]), generate_options(rng)
    table = TrackedTable(db, rng, make_lattice_sampler(rng, width, height), count, eps=eps, **options)
    table.run_edit_cycles(12)
    expected = compute_expected_labels(db, f"ST_DWithin(a.geom, b.geom, {eps})", DISTANCE, **options)
    assert sorted(map(sorted, get_cluster_members(table.read_labels("job_labels")))) == sorted(
        map(sorted, get_cluster_members(expected))
    )


@pytest.mark.parametrize("kind", ["text", "uuid", "bigint"])
def test_repair_supports_any_key_type(db, rng, kind):
    make = {
        "text": lambda k: rng.choice("aAbZé_'") + str(k),
        "uuid": lambda k: f"{rng.getrandbits(128):032x}",
        "bigint": lambda k: rng.choice([-1, 1]) * (2**62 + k),
    }
    TrackedTable(
        db, rng, make_lattice_sampler(rng, 14, 7), 110, key=(kind, make[kind]), eps=1, **generate_options(rng)
    ).run_edit_cycles(4)


@pytest.mark.parametrize("into", [False, True])
def test_repair_supports_partitions(db, rng, into):
    TrackedTable(
        db,
        rng,
        make_lattice_sampler(rng, 14, 7),
        110,
        partitioned=True,
        into=into,
        eps=1,
        **generate_options(rng),
    ).run_edit_cycles()


@pytest.mark.parametrize("kind", ["STORED", "VIRTUAL"])
def test_only_stored_generated_columns_are_repaired(db, rng, kind):
    table = TrackedTable(
        db,
        rng,
        make_lattice_sampler(rng, 9, 6),
        110,
        group_by=rng.choice(["heavy", "team,heavy"]),
        eps=1,
        **generate_options(rng),
    )
    virtual = (
        kind == "VIRTUAL" and db.info.server_version >= 180000
    )  # older servers have only the stored kind
    db.execute(
        f"ALTER TABLE t DROP heavy, ADD heavy bool GENERATED ALWAYS AS (mass > 0.5) {kind if virtual else 'STORED'}"
    )
    for step in range(4):
        table.apply_random_edits(db)
        table.assert_runs_match(repaired=step > 0 and not virtual)


def test_user_defined_function_forces_full_run(db, rng):
    """The filter's function is unchanged, but the function that it calls is replaced."""
    inner = "CREATE OR REPLACE FUNCTION lightest() RETURNS float8 IMMUTABLE LANGUAGE sql AS 'SELECT {}'"
    db.execute(inner.format(0))
    db.execute(
        "CREATE OR REPLACE FUNCTION kept(float8) RETURNS bool IMMUTABLE LANGUAGE sql AS 'SELECT $1 > lightest()'"
    )
    condition = rng.choice([{"where": "kept(mass)"}, {"predicate": "kept(a.mass + b.mass)"}])
    table = TrackedTable(
        db, rng, make_lattice_sampler(rng, 9, 6), 110, eps=1, **condition, **generate_options(rng)
    )
    table.reference_options["overwrite"] = True  # the filter comes to exclude most labeled rows
    for lightest in (0.5, 0.15, 0.3):
        table.apply_random_edits(db)
        db.execute(inner.format(lightest))
        table.assert_runs_match(repaired=False)


def test_repair_supports_three_d(db, rng):
    def generate_point():
        return f"POINT({rng.randint(0, 6)} {rng.randint(0, 5)} {rng.randint(0, 3)})"

    TrackedTable(
        db,
        rng,
        generate_point,
        110,
        kind="geometry(PointZ,32632)",
        three_d=True,
        eps=1,
        **generate_options(rng),
    ).run_edit_cycles(4)


def test_repair_supports_time_groups_weights_filters_and_predicates(db, rng):
    choices = [
        {"time": "day", "time_eps": "1d"},
        {"group_by": rng.choice(["team", "team,heavy"])},
        {"weight": "mass", "min_weight": 0.8},
        {"where": "mass <> 0.2"},
        {"predicate": "a.mass <= b.mass + 0.5"},
        {"metric": "chebyshev"},
    ]
    options = {name: value for choice in rng.sample(choices, 4) for name, value in choice.items()}
    TrackedTable(
        db, rng, make_lattice_sampler(rng, 7, 5), 150, eps=1, **options, **generate_options(rng)
    ).run_edit_cycles()


def test_repair_supports_predicate_on_duplicate_points(db, rng):
    options = generate_options(rng) | {"predicate": "a.mass <= b.mass + 0.15 AND a.day <> b.day + 1"}
    TrackedTable(db, rng, make_lattice_sampler(rng, 4, 3), 150, eps=1, **options).run_edit_cycles(5)


def test_repair_supports_predicate_without_eps(db, rng):
    predicate = "abs(ST_X(a.geom) - ST_X(b.geom)) <= 1 AND a.day = b.day"
    TrackedTable(
        db, rng, make_lattice_sampler(rng, 25, 0), 110, predicate=predicate, **generate_options(rng)
    ).run_edit_cycles(5)


def test_repair_supports_lonlat_points(db, rng):
    lon, lat = rng.choice([(10, 50), (180, -17), (-179.999, -80)])

    def generate_point():
        return f"{(lon + rng.randint(-6, 6) * 0.001 + 180) % 360 - 180} {lat + rng.randint(-5, 5) * 0.001}"

    kind = rng.choice(["geometry(Point,4326)", "geography(Point,4326)"])
    TrackedTable(
        db, rng, lambda: f"POINT({generate_point()})", 110, kind=kind, eps="115m", **generate_options(rng)
    ).run_edit_cycles(6)


def test_repair_supports_lonlat_lines(db, rng):
    def generate_line():
        x, y = rng.uniform(0, 0.02), 50 + rng.uniform(0, 0.012)
        return f"LINESTRING({x} {y},{x + rng.uniform(0, 0.002)} {y + rng.uniform(0, 0.001)})"

    TrackedTable(
        db, rng, generate_line, 70, kind="geometry(LineString,4326)", eps="80m", **generate_options(rng)
    ).run_edit_cycles(4)


def test_repair_supports_mixed_shapes(db, rng):
    def generate_shape():
        x, y = rng.randint(0, 22), rng.randint(0, 14)
        bow_tie = f"POLYGON(({x} {y},{x + 2} {y + 2},{x + 2} {y},{x} {y + 2},{x} {y}))"
        return rng.choice(
            [make_square(x, y), make_square(x, y, 2), bow_tie, f"LINESTRING({x} {y},{x + 3} {y + 1})"]
        )

    options = rng.choice([{"intersects": True}, {"intersects": True, "min_area": "5m2"}, {"eps": 0.5}])
    TrackedTable(
        db, rng, generate_shape, 80, kind="geometry(Geometry,32632)", **options, **generate_options(rng)
    ).run_edit_cycles(6)


def test_repair_handles_late_commits_rollbacks_and_truncation(db, module_url, rng):
    table = TrackedTable(db, rng, make_lattice_sampler(rng, 11, 9), 110, eps=1, **generate_options(rng))
    with psycopg.connect(module_url) as late:
        for _ in range(5):
            table.insert_rows(late, 6)  # takes the earlier numbers in the log
            table.apply_random_edits(db)
            table.assert_runs_match()
            rng.choice([late.commit, late.commit, late.rollback])()
            table.assert_runs_match()
    db.execute("TRUNCATE t")
    table.insert_rows(db, 90)
    table.assert_runs_match(repaired=False)
    table.run_edit_cycles(2)


def test_repair_supports_web_mercator(db, rng):
    def generate_point():
        return f"POINT({rng.randint(0, 12) * 100} {8.4e6 + rng.randint(0, 9) * 100})"

    TrackedTable(
        db, rng, generate_point, 110, kind="geometry(Point,3857)", eps="55m", **generate_options(rng)
    ).run_edit_cycles(4)


def test_row_inserted_during_full_run_can_split_off(db, rng, monkeypatch):
    x_values = iter([0, 1, 2, 3, 4, 5, 6, 7])
    table = TrackedTable(db, rng, None, 0, eps=1, min_points=1)
    table.generate_values = lambda: (0, f"SRID=32632;POINT({next(x_values)} 0)", None, None, 1)
    table.insert_rows(db, 7)
    compute_labels = plan.ClusterRun.compute_labels
    with monkeypatch.context() as patch:
        patch.setattr(
            plan.ClusterRun, "compute_labels", lambda *args: table.insert_rows(db, 1) or compute_labels(*args)
        )
        jobs.run(db, "j", full=True)
    db.execute("DELETE FROM t WHERE id = 7")
    assert jobs.run(db, "j").events.split == {1: [2]}


def test_repair_converges_under_concurrent_writes(db, module_url, rng):
    table = TrackedTable(db, rng, make_lattice_sampler(rng, 14, 12), 200, eps=1, **generate_options(rng))
    stop, errors = threading.Event(), []

    def write_continuously():
        try:
            with psycopg.connect(module_url, autocommit=True) as conn:
                while not stop.wait(0.01):
                    table.apply_random_edits(conn)
        except psycopg.Error as error:
            errors.append(error)

    (thread := threading.Thread(target=write_continuously)).start()
    try:
        strategies = [jobs.run(module_url, "j", full=k == 3).strategy for k in range(7)]
    finally:
        stop.set()
        thread.join()
    strategies.append(jobs.run(db, "j").strategy)
    assert (errors, strategies.count("incremental")) == ([], 7)
    assert dbscan_db.cluster(db, "t", dry_run=True, overwrite=True, **table.job_options).written == 0


@pytest.mark.parametrize("kind", ["text", "numeric"])
def test_ties_go_to_the_smallest_key(db, rng, kind):
    """Insert two equal clusters at once, and then a border midway between them."""
    x_values = iter([0, 0.2, 0.5, 1, 3, 3.5, 3.8, 4, 2])
    keys = dict(enumerate(rng.sample(list("aAbBcCéZ_" if kind == "text" else range(9)), 9), 1))
    table = TrackedTable(db, rng, None, 0, key=(kind, keys.get), eps=1, min_points=4)
    table.generate_values = lambda: (0, f"SRID=32632;POINT({next(x_values)} 0)", None, None, 1)
    for count in (8, 1):
        table.insert_rows(db, count)
        table.assert_runs_match()
    assert table.read_labels("job_labels")[keys[9]] == (
        table.read_labels("job_labels")[min(keys[4], keys[5])][0],
        "border",
    )


def test_repair_continues_from_tiled_run(db, rng):
    with limit_tile_rows(30):
        table = TrackedTable(db, rng, make_lattice_sampler(rng, 14, 9), 130, eps=1, **generate_options(rng))
    table.run_edit_cycles(3)

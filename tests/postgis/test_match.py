"""`match`: an id follows its cluster through a reload that gives the rows other keys."""

import json
import random

import psycopg
import pytest
from live import read_metadata
from oracle import fill_table, limit_tile_rows

import dbscan_db
from dbscan_db import InputError, jobs
from dbscan_db.postgis.tiles import bounded

OPTIONS = {"eps": 2, "min_points": 2, "summary": "s"}
OUTPUTS = [pytest.param({}, id="column"), pytest.param({"into": "o"}, id="into")]
NAMES = {f"town {index}": index for index in range(6)}


def make_towns(indices, side=3):
    """Return the points of a square of `side` by `side` rows for each town. Town k begins at x = 100 k."""
    return [(100 * index + x, y) for index in indices for x in range(side) for y in range(side)]


def name_clusters(conn):
    conn.execute("ALTER TABLE s ADD name text")
    conn.execute("UPDATE s SET name = 'town ' || floor(ST_X(center) / 100)")


def get_named_towns(conn, into=None):
    """Return the town of each name, through the rows' labels. Assert that the summary agrees with those."""
    rows = f"t JOIN {into} USING (id)" if into else "t"
    query = f"""SELECT name, min(ST_X(geom))::int / 100, count(*) = size AND bool_and(ST_Covers(outline, geom))
        FROM {rows} JOIN s USING (cluster_id) GROUP BY s.cluster_id"""
    clusters = conn.execute(query).fetchall()
    assert all(agrees for *_, agrees in clusters)
    return {name: town for name, town, _ in clusters if name}


def dump_outputs(conn):
    """Return the rows and comments of all user tables."""
    tables = conn.execute(
        "SELECT relname FROM pg_class WHERE relname IN ('t', 'o', 's') ORDER BY 1"
    ).fetchall()
    query = "SELECT array_agg(r::text ORDER BY r::text), obj_description('{0}'::regclass) FROM {0} r"
    return [conn.execute(query.format(table)).fetchone() for (table,) in tables]


@pytest.fixture
def named_towns(conn):
    """Return a function that clusters six towns and names them."""

    def cluster_and_name(**options):
        fill_table(conn, make_towns(range(6)))
        dbscan_db.cluster(conn, "t", **OPTIONS, **options)
        name_clusters(conn)

    return cluster_and_name


@pytest.mark.parametrize("output", [[], ["--into", "o"]], ids=["column", "into"])
def test_reloading_a_file_without_ids_is_refused_until_matched_by_location(conn, cli, tmp_path, output):
    points, path = make_towns(range(6), side=5), tmp_path / "towns.csv"
    command = ["cluster", "t", "--eps", "2", "--min-points", "2", "--summary", "s", *output]

    def load_points(selected):
        path.write_text("x,y\n" + "".join(f"{x},{y}\n" for x, y in selected))
        dbscan_db.load(conn, path, "t", srid=32632, overwrite=True)

    load_points(random.Random(0).sample(points, 135))
    assert cli(*command).returncode == 0
    name_clusters(conn)
    load_points(points)
    before = dump_outputs(conn)
    rejected_run = cli(*command)
    assert (
        rejected_run.returncode == 2
        and "--match location" in rejected_run.stderr
        and "--match rows" in rejected_run.stderr
    )
    assert dump_outputs(conn) == before
    assert cli(*command, "--match", "location").returncode == 0
    assert get_named_towns(conn, *output[1:]) == NAMES


@pytest.mark.parametrize("output", OUTPUTS)
def test_match_location_persists_across_reloads_and_reissues_no_id(conn, named_towns, output):
    named_towns(**output, match="location")
    for towns, born, gone in [
        ([6, 5, 4, 3, 2, 1, 0], [7], []),
        (range(6), [], [7]),
        ([8, *range(6)], [8], []),
    ]:
        fill_table(conn, make_towns(towns))
        events = dbscan_db.cluster(conn, "t", **OPTIONS, **output).events
        assert (events.born, events.gone) == (born, gone)
        assert get_named_towns(conn, **output) == NAMES
    assert dbscan_db.cluster(conn, "t", **OPTIONS, **output).written == 0


@pytest.mark.parametrize("output", OUTPUTS)
def test_match_rows_persists_for_moving_clusters(conn, named_towns, output):
    named_towns(**output)
    move = "UPDATE t SET geom = ST_Translate(geom, 0, 50)"
    conn.execute(move)
    with pytest.raises(InputError, match=r"6 of 6 cluster ids would move.*`match='rows'`"):
        dbscan_db.cluster(conn, "t", **OPTIONS, **output)
    dbscan_db.cluster(conn, "t", **OPTIONS, **output, match="rows")
    conn.execute(move)
    dbscan_db.cluster(conn, "t", eps=2, min_points=2, **output)  # without the summary
    assert dbscan_db.cluster(conn, "t", **OPTIONS, **output).written == 0
    assert get_named_towns(conn, **output) == NAMES


def test_half_of_the_clusters_may_move(conn, named_towns):
    named_towns()
    conn.execute("UPDATE t SET geom = ST_Translate(geom, 0, 50) WHERE cluster_id <= 3")
    dbscan_db.cluster(conn, "t", **OPTIONS)
    assert get_named_towns(conn) == NAMES


def test_a_reload_restarts_the_ids_if_the_summary_holds_no_user_data(conn):
    for towns in ([0, 1], [1, 0]):
        fill_table(conn, make_towns(towns))
        assert dbscan_db.cluster(conn, "t", **OPTIONS).events.born == [1, 2]


def test_match_option_does_not_change_clustering_identity(conn, named_towns):
    named_towns(role_column="role")
    before = read_metadata(conn)
    result = dbscan_db.cluster(conn, "t", **OPTIONS, role_column="role", match="location")
    assert (result.written, read_metadata(conn).match) == (0, "location")
    assert read_metadata(conn) == before and read_metadata(conn).is_same_clustering(before)
    assert dbscan_db.quality(conn, "t").clusters == 6


def test_location_needs_a_summary_with_outlines(conn, named_towns):
    with pytest.raises(InputError, match="add `summary`"):
        dbscan_db.cluster(conn, "t", eps=2, match="location")
    named_towns(match="location")
    with pytest.raises(InputError, match=r"matched by location.*add `summary`"):
        dbscan_db.cluster(conn, "t", eps=2)
    fill_table(conn, [0, 1], table="f", value=("int", [1, 2]))
    with pytest.raises(InputError, match="no geometry"):
        dbscan_db.cluster(conn, "f", eps=2, features="value", summary="fs", match="location")


def test_a_dry_run_predicts_the_refusal_and_the_ids(conn, url, named_towns):
    named_towns(into="o")
    fill_table(conn, make_towns([5, 4, 3, 2, 1, 0]))
    before, options = dump_outputs(conn), OPTIONS | {"into": "o"}
    with pytest.raises(InputError, match="6 of 6"):
        dbscan_db.cluster(conn, "t", **options, dry_run=True)
    predicted = dbscan_db.cluster(conn, "t", **options, dry_run=True, match="location")
    read_only = psycopg.conninfo.make_conninfo(url, options="-c default_transaction_read_only=on")
    assert dbscan_db.cluster(read_only, "t", **options, dry_run=True).clusters == 6
    with pytest.raises(InputError, match="temporary table"):
        dbscan_db.cluster(read_only, "t", **options, dry_run=True, match="location")
    assert dump_outputs(conn) == before
    actual = dbscan_db.cluster(conn, "t", **options, match="location")
    assert (predicted.written, predicted.events) == (actual.written, actual.events)
    assert actual.written == 54


@pytest.mark.parametrize(
    ("options", "column_type", "values"),
    [
        ({"group_by": "tag"}, "text", ["a", "b", None]),
        ({"time": "tag", "time_eps": "1d"}, "date", ["2024-01-01", "2024-02-01", "2024-03-01"]),
    ],
)
def test_colocated_clusters_are_matched_by_group_or_time(conn, options, column_type, values):
    def load_and_cluster(tags, **extra_options):
        fill_table(conn, make_towns([0, 0, 0]), tag=(column_type, [tag for tag in tags for _ in range(9)]))
        dbscan_db.cluster(conn, "t", **OPTIONS, **options, into="o", **extra_options)
        return dict(conn.execute("SELECT DISTINCT tag, cluster_id FROM t JOIN o USING (id)").fetchall())

    expected = load_and_cluster(values)
    with pytest.raises(InputError, match="2 of 3"):
        load_and_cluster(values[::-1])
    assert load_and_cluster(values[::-1], match="location") == expected


def test_location_follows_a_reload_into_another_srid(conn, named_towns):
    named_towns(into="o")
    fill_table(conn, make_towns([5, 4, 3, 2, 1, 0]))
    conn.execute("UPDATE t SET geom = ST_Transform(geom, 32631)")
    options = OPTIONS | {"into": "o", "overwrite": True}
    with pytest.raises(InputError, match="6 of 6"):
        dbscan_db.cluster(conn, "t", **options)
    dbscan_db.cluster(conn, "t", **options, match="location")
    towns = conn.execute("SELECT name, ST_X(ST_Transform(center, 32632))::int / 100 FROM s")
    assert dict(towns.fetchall()) == NAMES


def test_location_reports_a_merge_once_and_returns_an_ended_id(conn, named_towns):
    named_towns(match="location")

    def reload_and_cluster(points):
        fill_table(conn, points)
        return dbscan_db.cluster(conn, "t", **OPTIONS).events

    bridged = [(x, 1) for x in range(3, 100)] + make_towns(range(6))
    assert reload_and_cluster(bridged).merged == {1: [2]}
    assert not any(vars(reload_and_cluster(bridged)).values())
    assert reload_and_cluster(make_towns([5, 4, 3, 2, 1, 0])).born == [2]
    assert get_named_towns(conn) == NAMES


@pytest.mark.parametrize("output", [*OUTPUTS, pytest.param({"key": "code"}, id="text_key")])
def test_tiles_match_by_location(conn, url, monkeypatch, output):
    stitched, stitch = [], bounded.stitch_tiles
    monkeypatch.setattr(bounded, "stitch_tiles", lambda *arguments: stitched.append(1) or stitch(*arguments))

    def load_towns(indices):
        fill_table(conn, make_towns(indices, side=9), code=("text", [f"{k:04}" for k in range(486)]))

    load_towns(range(6))
    dbscan_db.cluster(url, "t", **OPTIONS, **output)
    name_clusters(conn)
    load_towns([3, 4, 5, 0, 1, 2])
    options = OPTIONS | output | {"workers": 1}
    with limit_tile_rows(100):
        with pytest.raises(InputError, match="`match='location'`"):
            dbscan_db.cluster(url, "t", **options)
        assert dbscan_db.cluster(url, "t", **options, match="location").written == 486
        assert dbscan_db.cluster(url, "t", **options).written == 0
    assert len(stitched) == 3
    assert get_named_towns(conn, output.get("into")) == NAMES


def test_an_incremental_job_counts_all_clusters_and_matches_locations_in_full_runs(conn):
    fill_table(conn, make_towns(range(6)))
    jobs.add(conn, "j", "t", incremental=True, **OPTIONS)
    jobs.run(conn, "j")
    name_clusters(conn)
    conn.execute("UPDATE t SET geom = ST_Translate(geom, 0, 50) WHERE cluster_id = 1")
    assert jobs.run(conn, "j").strategy == "incremental"
    conn.execute(
        "UPDATE t SET geom = ST_Translate(geom, CASE WHEN id <= 36 THEN 200 ELSE -200 END, 0) WHERE id > 18"
    )
    with pytest.raises(InputError, match="4 of 6"):
        jobs.run(conn, "j")
    jobs.add(conn, "j", "t", incremental=True, replace=True, match="location", **OPTIONS)
    result = jobs.run(conn, "j")
    assert "location" in result.why_full
    assert get_named_towns(conn) == NAMES


def test_the_command_lists_the_ids_that_merged_or_split(conn, cli):
    fill_table(conn, [0, 1, 3, 4, 20, 21, 22, 23, 24, 25])
    command = ["cluster", "t", "--eps", "1", "--min-points", "2"]
    assert "changes" not in cli(*command).stdout
    conn.execute("UPDATE t SET geom = ST_Point(2, 0, 32632), cluster_id = NULL WHERE id = 8")
    lines = cli(*command, "--dry-run").stdout.splitlines()
    assert lines[-3:] == ["  merged     2 into 1", "  split      4 from 3", "  changes    1 merged, 1 split"]
    result = json.loads(cli(*command, "--json").stdout)
    assert result["events"] == {"born": 0, "merged": 1, "split": 1, "gone": 0}
    assert result["event_ids"] == {"merged": {"1": [2]}, "split": {"3": [4]}}

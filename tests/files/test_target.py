"""An output file gets the permissions and the location that a shell's `>` would give it, whatever its name."""

import os
import stat
import struct
from pathlib import Path

import pyogrio
import pytest
from oracle import fill_table

import dbscan_db
from dbscan_db import InputError

OPTIONS = {"eps": "200m", "min_points": 2}


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "source.csv"
    path.write_text("lon,lat\n8,47\n8.001,47\n9,47\n")
    return path


@pytest.fixture
def other_group():
    groups = {54321} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not groups:
        pytest.skip("This user is in only one group.")
    return min(groups)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def get_layer_names(path):
    return set(pyogrio.list_layers(path)[:, 0]) - {"layer_styles"}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("private.csv", ["labels", "t", "--eps", "2m", "-o"]),
        ("private.png", ["suggest", "t", "--min-points", "2", "--plot"]),
        ("private.html", ["report", "t", "-o"]),
    ],
)
def test_overwrite_keeps_the_mode_and_follows_a_link(conn, cli, tmp_path, name, arguments):
    fill_table(conn, [0, 1, 2, 3, 50])
    dbscan_db.cluster(conn, "t", eps="2m", min_points=2)
    (tmp_path / "data").mkdir()
    target, link = tmp_path / "data" / name, tmp_path / name
    target.touch(0o600)
    link.symlink_to(target)
    process = cli(*arguments, link, "--overwrite")
    assert process.returncode == 0, process.stderr
    assert link.is_symlink() and target.stat().st_size > 0 and get_mode(target) == 0o600
    assert [*target.parent.iterdir()] == [target]


def test_a_new_file_gets_the_umask_and_the_group_of_a_setgid_directory(source, tmp_path, other_group):
    os.chown(tmp_path, -1, other_group)
    tmp_path.chmod(0o2770)
    dbscan_db.labels(source, output=tmp_path / "out.shp", **OPTIONS)
    permissions = {(path.stat().st_gid, get_mode(path)) for path in tmp_path.glob("out.*")}
    assert permissions == {(other_group, get_mode(source))}


def test_new_sidecars_get_the_permissions_of_the_main_file(source, tmp_path, other_group):
    (output := tmp_path / "out.shp").touch(0o640)
    os.chown(output, -1, other_group)
    dbscan_db.labels(source, output=output, overwrite=True, **OPTIONS)
    assert {(path.stat().st_gid, get_mode(path)) for path in tmp_path.glob("out.*")} == {(other_group, 0o640)}


def test_group_permissions_are_dropped_if_chown_fails(source, tmp_path, other_group, monkeypatch):
    def deny_chown(*_):
        raise PermissionError

    (output := tmp_path / "out.csv").touch(0o640)
    os.chown(output, -1, other_group)
    monkeypatch.setattr(os, "fchown", deny_chown)
    dbscan_db.labels(source, output=output, overwrite=True, **OPTIONS)
    assert get_mode(output) == 0o600


def test_overwrite_keeps_the_acl(source, tmp_path):
    # The owner and user 54321 may read. The group may not, though the mode shows the mask in its bits.
    entries = [(1, 6, -1), (2, 4, 54321), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    (output := tmp_path / "out.csv").touch()
    try:
        os.setxattr(output, "system.posix_acl_access", acl)
    except AttributeError, OSError:
        pytest.skip("This file system has no POSIX ACLs.")
    dbscan_db.labels(source, output=output, overwrite=True, **OPTIONS)
    assert os.getxattr(output, "system.posix_acl_access") == acl


def test_sidecars_are_written_beside_the_target_of_a_link(source, tmp_path):
    (tmp_path / "data").mkdir()
    (link := tmp_path / "current.shp").symlink_to("data/v1.shp")
    with pytest.raises(InputError, match="exists"):
        dbscan_db.labels(source, output=link, **OPTIONS)
    dbscan_db.labels(source, output=link, overwrite=True, **OPTIONS)
    assert list(pyogrio.read_dataframe(tmp_path / "data/v1.shp").role) == ["core", "core", "noise"]


def test_uppercase_sidecars_are_replaced(source, tmp_path):
    for suffix in ("SHP", "DBF", "QIX"):
        (tmp_path / f"OUT.{suffix}").write_text("stale")
    dbscan_db.labels(source, output=tmp_path / "OUT.SHP", overwrite=True, **OPTIONS)
    assert all(path.read_bytes() != b"stale" for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("stem", "layer"),
    [
        ("gpkg_out", "layer_gpkg_out"),
        ("(new)", "layer_(new)"),
        ("SQLite_1", "layer_SQLite_1"),
        (".hidden", "layer_.hidden"),
        ("2024 (a)", "2024 (a)"),
    ],
)
def test_a_geopackage_may_have_any_name(source, tmp_path, stem, layer):
    output = tmp_path / f"{stem}.gpkg"
    dbscan_db.labels(source, output=output, summary="gpkg_s", **OPTIONS)
    assert get_layer_names(output) == {layer, "layer_gpkg_s", "layer_gpkg_s_centers"}
    assert list(pyogrio.read_dataframe(output, layer=layer).role) == ["core", "core", "noise"]


def test_overwrite_deletes_no_layers_of_other_programs(source, tmp_path):
    output = tmp_path / "city.gpkg"
    dbscan_db.labels(source, output=output, summary="outlines", **OPTIONS)
    dbscan_db.labels(source, output=output, overwrite=True, **OPTIONS)
    assert get_layer_names(output) == {"city"}
    pyogrio.write_dataframe(pyogrio.read_dataframe(output, layer="city"), output, layer="roads")
    with pytest.raises(InputError, match=r"would delete its other layers \(roads\)"):
        dbscan_db.labels(source, output=output, overwrite=True, **OPTIONS)
    assert get_layer_names(output) == {"city", "roads"}


def test_a_shapefile_is_read_where_the_file_system_ignores_case(source, tmp_path, monkeypatch):
    dbscan_db.labels(source, output=tmp_path / "Roads.shp", **OPTIONS)
    # Such a file system opens either spelling, and lists only the stored one.
    entries = [*tmp_path.glob("Roads.*")]
    for entry in entries:
        if not (alias := entry.with_stem("roads")).exists():
            alias.symlink_to(entry)
    iterdir = Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: iter(entries) if path == tmp_path else iterdir(path))
    result = dbscan_db.labels(tmp_path / "roads.shp", output=tmp_path / "out.csv", **OPTIONS)
    assert (result.core, result.noise) == (2, 1)


@pytest.mark.parametrize("has_user_size_column", [False, True])
def test_exported_summary_omits_ended_clusters(conn, cli, tmp_path, has_user_size_column):
    fill_table(conn, [0, 1, 5, 6])
    dbscan_db.cluster(conn, "t", eps="1m", min_points=2, summary="s")
    conn.execute("ALTER TABLE s ADD name text; UPDATE s SET name = 'site ' || cluster_id")
    if has_user_size_column:
        conn.execute("ALTER TABLE s ADD cluster_size int DEFAULT 0")
    dbscan_db.cluster(conn, "t", eps="4m", min_points=2, summary="s")
    assert conn.execute("SELECT size FROM s ORDER BY size").fetchall() == [(0,), (4,)]
    assert cli("export", "t", tmp_path / "t.gpkg", "--summary", "s").returncode == 0
    for layer in ("outlines", "centers"):
        assert list(pyogrio.read_dataframe(tmp_path / "t.gpkg", layer=layer)["size"]) == [4]

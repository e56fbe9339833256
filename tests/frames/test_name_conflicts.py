"""A source column with the name of an output survives, by the same rule in frames and files."""

import pandas as pd
import pytest

import dbscan_db

OPTIONS = {"x": "lon", "y": "lat", "eps": "200m", "min_points": 2}


@pytest.fixture
def frame():
    return pd.DataFrame({"lon": [8, 8.001, 8.0005], "lat": 47.5, "role": ["nurse", "nurse", "driver"]})


def test_frames_and_files_keep_the_same_columns(frame, tmp_path, caplog):
    frame = frame.assign(role_2="deputy", cluster_id=[7, 8, 9])
    labeled = dbscan_db.labels(frame, crs=4326, **OPTIONS)
    assert "role of the source is written as role_3" in caplog.text
    assert labeled.drop(columns=["lon", "lat"]).to_dict("list") == {
        "role_3": ["nurse", "nurse", "driver"],
        "role_2": ["deputy"] * 3,
        "cluster_id_2": [7, 8, 9],
        "cluster_id": [1] * 3,
        "role": ["core"] * 3,
    }
    frame.to_csv(tmp_path / "source.csv", index=False)
    dbscan_db.labels(tmp_path / "source.csv", output=tmp_path / "out.csv", **OPTIONS)
    assert pd.read_csv(tmp_path / "out.csv").to_dict("list") == labeled.to_dict("list")


def test_a_summary_follows_a_renamed_input(frame):
    labeled = dbscan_db.labels(frame, crs=4326, group_by="role", **OPTIONS)
    assert list(dbscan_db.summary(labeled).group_value) == ["nurse"]


def test_a_summary_follows_the_renamed_labels_of_an_earlier_run(frame):
    first = dbscan_db.labels(frame, crs=4326, group_by="role", **OPTIONS)
    second = dbscan_db.labels(first, crs=4326, **OPTIONS | {"eps": "1m"})
    pd.testing.assert_frame_equal(
        dbscan_db.summary(second, column="cluster_id_2"),
        dbscan_db.summary(first).rename(columns={"cluster_id": "cluster_id_2"}),
    )
    assert dbscan_db.summary(second).empty

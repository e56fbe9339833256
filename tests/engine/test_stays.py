"""Stays, against their definition and on tracks whose stays are known."""

import numpy as np
import pandas as pd
import pytest
from samples import label_points, normalize_labels

from dbscan_db import InputError

STAY_OPTIONS = {"method": "stays", "time": "at", "group_by": "track_id"}


def label_stays(points, seconds, track_ids, **options):
    columns = {"at": pd.to_datetime(seconds, unit="s"), "track_id": track_ids}
    return label_points(points, columns, **STAY_OPTIONS | options).cluster_id.to_numpy()


def find_stays_by_brute_force(points, seconds, track_ids, eps, duration, gap, max_outliers, gap_eps):
    labels = np.full(len(points), -1)
    for track_id in set(track_ids):
        track = np.array([i for i in np.lexsort((*points.T[::-1], seconds)) if track_ids[i] == track_id])
        intervals, radius = np.diff(seconds[track]), np.full(len(points), eps)
        for index in np.flatnonzero((intervals >= duration) & (intervals <= gap)):
            radius[track[index : index + 2]] = gap_eps
        for anchor in track.copy():
            if anchor not in track:
                continue
            distances = np.hypot(*(points[track] - points[anchor]).T)
            inliers = np.flatnonzero(distances <= np.maximum(radius[track], radius[anchor]))
            segment = np.cumsum(np.r_[0, np.diff(seconds[track]) > gap])[inliers]
            run = np.cumsum(np.r_[0, (np.diff(inliers) > max_outliers + 1) | (np.diff(segment) > 0)])
            stay = track[inliers][run == run[track[inliers] == anchor]]
            if seconds[anchor] - seconds[stay[0]] >= duration:
                labels[stay] = stay[0]
                track = track[seconds[track] > seconds[stay[-1]]]
    return labels


@pytest.mark.parametrize(("max_outliers", "gap_eps"), [(0, None), (1, None), (3, None), (0, 8), (1, 8)])
@pytest.mark.parametrize("seed", range(15))
def test_stays_match_oracle_in_any_row_order(seed, max_outliers, gap_eps):
    """On a grid, with several fixes at some instants, and a tenth of the fixes displaced."""
    rng = np.random.default_rng(seed)
    points, track_ids = rng.integers(-2, 3, (400, 2)).cumsum(axis=0), np.sort(rng.integers(0, 3, 400))
    seconds = rng.choice([0, 1, 2, 9], 400, p=[0.2, 0.5, 0.25, 0.05]).cumsum() % 500
    eps, duration, gap = 3 + seed % 4, 2 + seed % 5, [2, 9, None][seed % 3]
    gap = max(gap, duration) if gap and gap_eps else gap
    points += rng.integers(-12, 13, (400, 2)) * (rng.random((400, 1)) < 0.1)
    order = rng.permutation(400)
    points, seconds, track_ids = points[order], seconds[order], track_ids[order]
    options = {"max_outliers": max_outliers, "gap_eps": gap_eps, "time_eps": gap and f"{gap}s"}
    cluster_ids = label_stays(points, seconds, track_ids, eps=eps, min_duration=f"{duration}s", **options)
    expected = find_stays_by_brute_force(
        points, seconds, track_ids, eps, duration, gap or np.inf, max_outliers, gap_eps or eps
    )
    assert cluster_ids.max() > 0
    assert normalize_labels(cluster_ids) == normalize_labels(expected)
    spans = (
        pd.DataFrame({"track_id": track_ids, "at": seconds})[cluster_ids > 0]
        .groupby(["track_id", cluster_ids[cluster_ids > 0]])
        .at
    )
    for _, track_spans in spans.agg(["min", "max"]).sort_values("min").groupby("track_id"):
        assert (track_spans["max"] - track_spans["min"] >= duration).all()
        assert (track_spans["min"].to_numpy()[1:] > track_spans["max"].to_numpy()[:-1]).all()


@pytest.mark.parametrize("crs", [32632, 4326])
def test_each_long_stop_is_one_stay_however_it_is_approached(crs):
    """A fix every 30 s, with 10 m of noise. Stops last an hour or two minutes, in turn."""
    rng, positions, stop = np.random.default_rng(0), [], []
    for k in range(80):
        dwell, walk = 4 if k % 2 else 120, np.linspace(0, 1000, rng.integers(15, 30))[1:-1]
        positions += [1000 * k] * dwell + [*(1000 * k + walk)]
        stop += [k] * dwell + [-1] * len(walk)
    points, stop = (
        np.c_[positions, np.zeros(len(positions))] + rng.normal(0, 10, (len(positions), 2)),
        np.array(stop),
    )
    if crs == 4326:  # across the antimeridian
        points = (points / 111_320 + [359.7, 180]) % 360 - 180
    cluster_ids = label_stays(points, 30 * np.arange(len(stop)), 0, crs=crs, eps="100m", min_duration="10min")
    assert cluster_ids.max() == 40
    assert cluster_ids[stop >= 0].tolist() == [-1 if k % 2 else k // 2 + 1 for k in stop[stop >= 0]]


@pytest.fixture
def label_track(cli, tmp_path):
    """Run `labels` on a CSV track along the equator. Return the cluster ids, with 0 for noise, and stderr."""

    def run_labels(minutes, meters, *flags):
        source, output = tmp_path / "track.csv", tmp_path / "labeled.csv"
        times = pd.to_datetime(minutes, unit="m", utc=True)
        pd.DataFrame({"time": times, "lat": 0.0, "lon": 11 + np.array(meters) / 111_320}).to_csv(
            source, index=False
        )
        options = ["--method", "stays", "--time", "time", "--eps", "100m", "--min-duration", "10min"]
        result = cli("labels", str(source), "-o", str(output), "--overwrite", *options, *flags)
        return pd.read_csv(output).cluster_id.fillna(0).tolist(), result.stderr

    return run_labels


def test_one_outlier_is_noise_and_does_not_end_the_stay(label_track):
    minutes, meters = range(0, 481, 20), [0] * 12 + [260] + [0] * 12
    assert label_track(minutes, meters)[0] == [1] * 12 + [0] + [1] * 12
    assert label_track(minutes, meters, "--time-eps", "20min")[0] == [1] * 12 + [0] + [1] * 12
    assert label_track(minutes, meters, "--max-outliers", "0")[0] == [1] * 12 + [0] + [2] * 12


def test_periodic_outliers_leave_one_stay(label_track):
    meters = [260 if minute % 8 == 7 else 0 for minute in range(481)]
    assert label_track(range(481), meters)[0] == [0 if offset else 1 for offset in meters]


def test_gap_eps_extends_a_stay_across_a_silence(label_track):
    minutes, meters = [0, 2, 4, 6, 550, 552, 554], [0, 900, 1800, 2400, 2270, 1500, 600]
    cluster_ids, stderr = label_track(minutes, meters)
    assert not any(cluster_ids)
    assert "add --gap-eps" in stderr
    assert label_track(minutes, meters, "--gap-eps", "300m")[0] == [0, 0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize("meters", [[0] + [130] * 30, [0, 130] + [0] * 29])
def test_fixes_after_a_silence_continue_the_stay(label_track, meters):
    assert label_track([0, *range(540, 570)], meters, "--gap-eps", "300m")[0] == [1] * 31


def test_a_track_that_is_one_stay_gets_no_advice(label_track):
    cluster_ids, stderr = label_track(range(60), [0, 5] * 30)
    assert cluster_ids == [1] * 60
    assert "try" not in stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_duration": None}, "needs a `time` column and a `min_duration`"),
        ({"min_duration": "0s"}, "above 0"),
        ({"min_duration": "10"}, "`min_duration` cannot be"),
        ({"time": None}, "needs a `time`"),
        ({"eps": None}, "add `eps`"),
        ({"min_points": 3}, "`min_cluster_size` for the fewest fixes"),
        ({"max_width": 5}, "drop `max_width`"),
        ({"max_outliers": -1}, "`max_outliers` cannot be -1"),
        ({"gap_eps": "far"}, "`gap_eps` cannot be"),
        ({"gap_eps": 4}, "`gap_eps` 4 is smaller than `eps`"),
        ({"gap_eps": 9, "time_eps": "30s"}, "increase `time_eps`"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        label_stays([(0, 0)], [0], 0, **{"eps": 5, "min_duration": "1min"} | options)

import io

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
from matplotlib.figure import Figure
from oracle import fill_table
from reports.pictures import find_image_colors, read_pixels

import dbscan_db
from dbscan_db.reports.scene import NOISE_COLOR, PALETTE

XY = np.array([(0, 0), (1, 0), (0, 1), (20, 10), (21, 10), (10, 5), (np.nan, 0)]) * 10 + 500
POINTS = np.append(shapely.points(XY[:-1]), None)
FRAME = pd.DataFrame(XY, columns=["east", "north"])
SOURCES = {
    "points": (geopandas.GeoSeries(POINTS, crs=32632), {}),
    "polygons": (geopandas.GeoDataFrame(geometry=shapely.buffer(POINTS, 3), crs=32632), {}),
    "columns": (FRAME, {"x": "east", "y": "north", "column": "c"}),
    "features": (FRAME, {"features": "east,north"}),
    "array": (XY, {}),
    "array in a CRS": (XY, {"crs": 32632}),
}


def render_png(axes):
    file = io.BytesIO()
    axes.figure.savefig(file, format="png")
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("kind", SOURCES)
def test_rows_are_drawn_at_frame_coordinates(kind):
    source, options = SOURCES[kind]
    other, axes = Figure().subplots(2)
    assert dbscan_db.plot(dbscan_db.labels(source, eps=12, min_points=2, **options), ax=axes) is axes
    picture = read_pixels(render_png(axes))
    x, y = axes.transData.transform(XY[[1, 4, 5]]).astype(int).T
    # Shapes are translucent.
    colors = np.array([list(int(value).to_bytes(3)) for value in picture[len(picture) - 1 - y, x]])
    expected_colors = np.array([list(bytes.fromhex(color[1:])) for color in (*PALETTE[:2], NOISE_COLOR)])
    assert (255 - colors) / (255 - colors).max(axis=1)[:, None] == pytest.approx(
        (255 - expected_colors) / (255 - expected_colors).max(axis=1)[:, None], abs=0.1
    )
    assert [text.get_text() for text in axes.texts] == ["#1", "#2"]
    assert not other.has_data()


def test_noise_and_names_can_be_omitted_and_other_layers_stay_in_view():
    labeled, axes = dbscan_db.labels(XY, eps=12, min_points=2), Figure().subplots()
    axes.plot([0, 1], [0, 1], "k")
    dbscan_db.plot(labeled, ax=axes, noise=False, names=False)
    assert find_image_colors(render_png(axes)) >= {*PALETTE[:2]}
    assert sum(len(line.get_xdata()) for line in axes.lines) == 2 + 5
    assert (axes.get_xlim()[0] < 0, list(axes.texts)) == (True, [])
    assert not dbscan_db.plot(labeled[:0], ax=Figure().subplots()).has_data()


def get_dots(source, **options):
    axes = dbscan_db.plot(source, ax=Figure().subplots(), **options)
    return np.array(sorted(tuple(xy) for line in axes.lines for xy in line.get_xydata()))


def test_world_projection_is_drawn_in_its_own_coordinates(conn):
    fill_table(conn, [*map(tuple, XY[:-1].tolist())], 3857)
    labeled = dbscan_db.labels("t", db=conn, eps="12m", min_points=2)
    dbscan_db.cluster(conn, "t", eps="12m", min_points=2)
    expected = np.array(sorted(XY[:-1].tolist()))
    assert get_dots(labeled) == pytest.approx(expected)
    assert np.sort(get_dots("t", db=conn), axis=0) == pytest.approx(np.sort(expected, axis=0))


def test_cluster_ids_and_coordinates_suffice():
    labeled = dbscan_db.labels(
        FRAME.assign(kind=1), x="east", y="north", group_by="kind", eps=12, min_points=2
    )
    subset = labeled[["east", "north", "cluster_id"]]
    assert get_dots(subset).tolist() == sorted(XY[:-1].tolist())
    subset.attrs.clear()
    assert get_dots(subset, x="north", y="east").tolist() == sorted(XY[:-1, ::-1].tolist())


def test_skipped_invalid_coordinates_are_not_drawn():
    frame = pd.DataFrame({"lon": [8, 8, 181], "lat": [47, 47, 91]})
    labeled = dbscan_db.labels(frame, x="lon", y="lat", crs=4326, eps="5m", min_points=2, skip_invalid=True)
    assert get_dots(labeled).tolist() == [[8, 47]] * 2


@pytest.mark.parametrize(
    ("labeled", "message"),
    [
        (XY, "no label column cluster_id"),
        (FRAME, "no label column cluster_id"),
        (geopandas.GeoDataFrame(geometry=POINTS).assign(cluster_id=-1), "not cluster ids"),
    ],
)
def test_input_without_cluster_ids_is_rejected(labeled, message):
    with pytest.raises(dbscan_db.InputError, match=message):
        dbscan_db.plot(labeled)

"""The plugin in real QGIS."""

import json
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import psutil
import psycopg
import pytest
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from real_qgis import Qgis, QgisError

import dbscan_db
from dbscan_db.embedded import temporary_server
from dbscan_db.engine.request import get_declared_options
from dbscan_db.formats.styles import STATUS_COLORS

pytestmark = pytest.mark.system

PASSWORD = "s3cret' x=\\s3cret"
HELPERS = """
from qgis.PyQt.QtWidgets import QTextEdit
from processing.gui.AlgorithmDialog import AlgorithmDialog
from processing.gui.BatchAlgorithmDialog import BatchAlgorithmDialog

def run(name, feedback=None, **parameters):
    global log
    log = feedback or QgsProcessingFeedback()
    parameters = {"INPUT": layer, "OUTPUT": "TEMPORARY_OUTPUT"} | parameters
    return processing.runAndLoadResults(f"dbscan_db:{name}", parameters, log)

def find_layer(path):
    return next(item for item in QgsProject.instance().mapLayers().values() if path in (item.source(), item.id()))

def read_column(layer, name):
    return [feature[name] for feature in layer.getFeatures()]

def render_colors(layer, column="cluster_id"):
    renderer, context, pairs = layer.renderer().clone(), QgsRenderContext(), []
    context.expressionContext().appendScope(QgsExpressionContextUtils.layerScope(layer))
    renderer.startRender(context, layer.fields())
    for feature in layer.getFeatures():
        context.expressionContext().setFeature(feature)
        (symbol,) = renderer.symbolsForFeature(feature, context)
        computed = symbol.symbolLayer(0).dataDefinedProperties()
        color, _ = computed.valueAsColor(QgsSymbolLayer.Property.FillColor, context.expressionContext(), symbol.color())
        pairs.append((feature[column], color.name()))
    renderer.stopRender(context)
    return pairs
"""


@pytest.fixture(scope="module")
def frame():
    """Three clusters of 40 and some noise, in degrees."""
    rng = np.random.default_rng(0)
    xy = np.r_[
        np.repeat([[0, 0], [1, 0], [0, 1]], 40, 0) + rng.normal(0, 0.02, (120, 2)), rng.random((30, 2))
    ]
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 60, 150), "D")
    values = {"n": range(150), "kind": ["café", "bar"] * 75, "seen": days}
    return gpd.GeoDataFrame(values, geometry=gpd.points_from_xy(*(xy / 50 + [8, 47]).T), crs=4326)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with Qgis(tmp_path_factory.mktemp("home")) as qgis:
        qgis(HELPERS)
        yield qgis


@pytest.fixture
def shops(frame, tmp_path):
    frame.to_file(path := tmp_path / "shops.gpkg")
    frame[:3].to_file(path, layer="other")
    return path


@pytest.fixture
def qgis(session, shops):
    """With the shops as `layer`, alone in the project."""
    session("layer = QgsProject.instance().addMapLayer(QgsVectorLayer(path, 'My shops'))", path=shops)
    yield session
    session("QgsProject.instance().clear()")


def compute_expected_labels(frame, **options):
    labels = dbscan_db.labels(frame, **{"eps": "100m", "min_points": 5} | options).cluster_id
    return [None if pd.isna(label) else label for label in labels]


def assert_colored(colors):
    by_label = dict(colors)
    assert len(set(map(tuple, colors))) == len(by_label) == len(set(by_label.values())) == 4
    assert by_label[None] == "#b4b4b4"


def test_every_declared_option_is_a_parameter(qgis):
    list_parameters = """
        definitions = QgsApplication.processingRegistry().algorithmById(name).parameterDefinitions()
        answer = {item.name().lower(): (item.type(), item.help()) for item in definitions}
    """
    on_table, on_layer = (
        qgis(list_parameters, name="dbscan_db:cluster_table"),
        qgis(list_parameters, name="dbscan_db:cluster"),
    )
    for name, option in get_declared_options().items():
        assert (name in on_layer) == (name != "geom" and not option.database), name
        if name != "geom":
            kind, help = on_table[name]
            assert (kind == "field") == bool(option.columns) and help and "`" not in help and "--" not in help


def test_file_is_read_without_copy_and_outputs_are_styled(qgis, frame):
    labels, colors, outlines, counts, log, progress = qgis("""
        feedback, progress = QgsProcessingFeedback(), []
        feedback.progressChanged.connect(progress.append)
        outputs = run("cluster", feedback, EPS="100m", MIN_POINTS=5, OUTLINES="TEMPORARY_OUTPUT")
        result = find_layer(outputs["OUTPUT"])
        answer = read_column(result, "cluster_id"), render_colors(result), render_colors(find_layer(outputs["OUTLINES"]))
        answer += outputs, log.textLog(), progress
    """)
    assert labels == compute_expected_labels(frame) and (counts["CLUSTERS"], counts["NOISE"]) == (
        3,
        labels.count(None),
    )
    assert_colored(colors)
    assert dict(outlines) == {label: color for label, color in colors if label}
    assert "Reading shops.gpkg" in log and "Copying" not in log and "within 100 m" in log and 100 in progress


def test_an_exported_geopackage_opens_colored_by_cluster(qgis, url, shops, tmp_path):
    dbscan_db.load(url, shops, "shops", layer="shops")
    dbscan_db.cluster(url, "shops", eps="100m", min_points=5)
    dbscan_db.export(url, "shops", tmp_path / "exported.gpkg")
    assert_colored(qgis("answer = render_colors(QgsVectorLayer(path))", path=tmp_path / "exported.gpkg"))


@pytest.mark.parametrize(
    "change",
    [
        "layer.selectByExpression('n >= 50'); source = QgsProcessingFeatureSourceDefinition(layer.id(), True)",
        "source = QgsProcessingFeatureSourceDefinition(layer.id(), filterExpression='n >= 50')",
        "layer.setSubsetString('n >= 50')",
        "layer.startEditing(); layer.deleteFeatures([*range(1, 51)])",
    ],
)
def test_only_the_features_that_qgis_shows_are_clustered(qgis, frame, change):
    fids, labels = qgis(f"""
        source = layer; {change}
        result = find_layer(run("cluster", INPUT=source, EPS="100m", MIN_POINTS=5)["OUTPUT"])
        answer = read_column(result, "fid"), read_column(result, "cluster_id")
    """)
    assert fids == [*range(51, 151)] and labels == compute_expected_labels(frame[50:])


def test_a_layer_in_memory_with_a_virtual_field_and_repeated_fids(qgis, frame):
    fids, labels = qgis("""
        layer = layer.materialize(QgsFeatureRequest())
        layer.dataProvider().changeAttributeValues({fid: {0: 7} for fid in layer.allFeatureIds()})
        layer.addExpressionField("n % 2", QgsField("--odd one", QMetaType.Type.Int))
        outputs = run("cluster", EPS="100m", MIN_POINTS=5, GROUP_BY=["--odd one", "kind"], COLUMN="c", OUTPUT="memory:")
        assert len(QgsProject.instance().mapLayers()) == 2
        result = find_layer(outputs["OUTPUT"])
        answer = read_column(result, "fid"), read_column(result, "c")
    """)
    assert fids == [7] * 150 and labels == compute_expected_labels(frame, group_by="kind")


def test_shapefile_keeps_encoding_and_uses_crs_assigned_in_qgis(qgis, frame, tmp_path):
    frame.to_crs(32632).drop(columns="seen").to_file(path := tmp_path / "s.shp", encoding="cp1252")
    path.with_suffix(".prj").unlink()
    code = """
        layer = QgsVectorLayer(path)
        layer.setCrs(QgsCoordinateReferenceSystem(crs))
        output_path = path + (".geojson" if crs else "") + ".fgb"
        result = find_layer(run("cluster", EPS=eps, MIN_POINTS=5, OUTPUT=output_path)["OUTPUT"])
        answer = read_column(result, "kind")[0], read_column(result, "cluster_id")
    """
    expected = ["café", compute_expected_labels(frame.to_crs(32632))]
    assert (
        qgis(code, path=path, crs="", eps=100)
        == qgis(code, path=path, crs="EPSG:32632", eps="100m")
        == expected
    )


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (
            "",
            "No neighborhood was given; add “Distance (eps)”, as in “Distance (eps)” = 150m, or “Intersects”.",
        ),
        ("EPS='1m', WEIGHT='n'", "“Weight” and “Min weight” go together"),
        (
            "EPS='1m', INPUT=QgsProcessingFeatureSourceDefinition(layer.id(), True)",
            "My shops has no features",
        ),
        (
            "EPS='1m', INPUT=layer.materialize(QgsFeatureRequest().setFlags(QgsFeatureRequest.NoGeometry))",
            "no geometry",
        ),
        ("EPS='1m', OUTPUT=layer.source()", "would replace My shops; choose another file."),
    ],
)
def test_errors_use_dialog_labels(qgis, shops, parameters, message):
    before = shops.read_bytes()
    with pytest.raises(QgisError) as raised:
        qgis(f"run('cluster', {parameters})")
    assert message in str(raised.value) and shops.read_bytes() == before


def test_cancel_stops_the_command_and_leaves_no_file(qgis, tmp_path):
    (directory := tmp_path / "out").mkdir()
    with pytest.raises(QgisError, match="Canceled"):
        qgis(
            """
            feedback = QgsProcessingFeedback()
            feedback.progressChanged.connect(feedback.cancel)
            run("hotspots", feedback, EPS="100m", SIMULATIONS=9_999_999, UNIFORM=True, OUTPUT=path)
            """,
            path=directory / "spots.gpkg",
        )
    assert not psutil.Process(qgis("answer = os.getpid()")).children() and not any(directory.iterdir())


def test_hot_spots_and_sweep_produce_outputs(qgis, tmp_path):
    periods, p_values, log = qgis(
        """
        area = processing.run("native:polygonfromlayerextent", {"INPUT": layer, "OUTPUT": "memory:"})["OUTPUT"]
        outputs = run("hotspots", EPS="100m", MIN_POINTS=8, TIME="seen", PERIOD="month", SIMULATIONS=19, BASELINE=area)
        answer = [read_column(find_layer(outputs["OUTPUT"]), name) for name in ("hotspot_id", "p_value")]
        run("sweep", EPS="1m, 100m", MIN_POINTS="5", OUTPUT=page)
        answer.append(log.textLog())
        """,
        page=tmp_path / "map.html",
    )
    assert sorted(periods) == [1, 1, 2, 2, 3, 3] and set(p_values) == {0.05}
    assert [line.split()[:3] for line in log.splitlines() if "m    " in line] == [
        ["1m", "5", "0"],
        ["100m", "5", "3"],
    ]
    assert "100m" in (tmp_path / "map.html").read_text()


def test_hot_spots_take_each_null_hypothesis_and_are_colored_by_status(qgis):
    hypotheses, colors = qgis(
        """
        controls = processing.run("native:translategeometry", {"INPUT": layer, "DELTA_X": 0.005, "OUTPUT": "memory:"})
        periods, hypotheses = {"TIME": "seen", "PERIOD": "28d", "CHANGE": "share"}, []
        for options in ({"UNIFORM": True}, {"CONTROLS": controls["OUTPUT"]}, periods, periods | {"BASELINE": layer}):
            outputs = run("hotspots", EPS="100m", MIN_POINTS=8, SIMULATIONS=3, **options)
            hypotheses.append(log.textLog().partition("Tested against this: ")[2].splitlines()[0])
        answer = [hypotheses, render_colors(find_layer(outputs["OUTPUT"]), "status")]
        """
    )
    assert len(set(hypotheses)) == 3 and hypotheses[2] == hypotheses[3]
    assert len(dict(colors)) > 1 and all(STATUS_COLORS[status] == color for status, color in colors)


def test_a_model_feeds_the_suggestion_to_cluster_under_qgis_process(qgis, frame, shops, tmp_path):
    qgis(
        """
        Source, model = QgsProcessingModelChildParameterSource, QgsProcessingModelAlgorithm("m")
        model.addModelParameter(QgsProcessingParameterFeatureSource("rows"), QgsProcessingModelParameter("rows"))
        for name in ("suggest", "cluster"):
            child = QgsProcessingModelChildAlgorithm(f"dbscan_db:{name}")
            child.setChildId(name)
            child.addParameterSources("INPUT", [Source.fromModelParameter("rows")])
            if name == "cluster":
                child.addParameterSources("EPS", [Source.fromChildOutput("suggest", "EPS")])
                output = QgsProcessingModelOutput("labeled")
                output.setChildId(name)
                output.setChildOutputName("OUTPUT")
                child.setModelOutputs({"labeled": output})
            model.addChildAlgorithm(child)
        model.toFile(path)
        """,
        path=tmp_path / "m.model3",
    )
    inputs = [f"rows={shops}|layername=shops", f"cluster:labeled={tmp_path}/o.csv"]
    command = [qgis.prefix / "bin" / "qgis_process", "run", tmp_path / "m.model3", "--", *inputs]
    process = subprocess.run(command, env=qgis.environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    expected = compute_expected_labels(frame, eps=dbscan_db.suggest(frame).eps, min_points=4)
    assert pd.read_csv(tmp_path / "o.csv").cluster_id.fillna(0).tolist() == [label or 0 for label in expected]


@pytest.fixture(scope="module")
def password_url(frame, tmp_path_factory):
    """The URL of a temporary server with the shops table, which requires a password of the role gis."""
    frame.to_file(path := tmp_path_factory.mktemp("shops") / "shops.gpkg")
    with temporary_server() as server, psycopg.connect(server.url, autocommit=True) as conn:
        dbscan_db.load(server.url, path, '"My Shops"')
        conn.execute(sql.SQL("CREATE ROLE gis LOGIN PASSWORD {}").format(PASSWORD))
        conn.execute('ALTER TABLE "My Shops" OWNER TO gis')
        rules = Path(conn.execute("SHOW hba_file").fetchone()[0])
        rules.write_text("local all gis scram-sha-256\n" + rules.read_text())
        conn.execute("SELECT pg_reload_conf()")
        yield server.url


@pytest.mark.parametrize(
    "login",
    [
        "uri.setUsername('gis'); uri.setPassword(password)",
        "uri.setUsername('gis'); QgsCredentials.instance().put(uri.connectionInfo(False), 'gis', password)",
        "stored, vault = QgsAuthMethodConfig('Basic'), QgsApplication.authManager(); stored.setName('gis'); "
        "stored.setConfigMap({'username': 'gis', 'password': password}); vault.setMasterPassword('m', True); "
        "vault.storeAuthenticationConfig(stored); uri.setAuthConfigId(stored.id())",
    ],
    ids=["in the source", "typed", "stored"],
)
def test_cluster_table_writes_labels_without_leaking_password(qgis, frame, password_url, login):
    with psycopg.connect(password_url) as conn:
        conn.execute('ALTER TABLE "My Shops" DROP IF EXISTS cluster_id')
    labels, displayed = qgis(
        f"""
        uri = QgsDataSourceUri()
        uri.setConnection(db["host"], db.get("port", ""), db["dbname"], "", "")
        uri.setDataSource("public", "My Shops", "geom", "n >= 50")
        {login}
        layer = QgsProject.instance().addMapLayer(QgsVectorLayer(uri.uri(False), "shops", "postgres"))
        displayed, context = [], processing.createContext()
        sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and displayed.append(arguments[1]))
        dialog = AlgorithmDialog(QgsApplication.processingRegistry().createAlgorithmById("dbscan_db:cluster_table"))
        dialog.setParameters(dict(INPUT=layer.id(), **options))
        dialog.algorithmFinished.connect((loop := QEventLoop()).quit)
        dialog.runAlgorithm()
        loop.exec()
        displayed.append(dialog.findChild(QTextEdit, "txtLog").toPlainText())
        algorithm = QgsApplication.processingRegistry().createAlgorithmById("dbscan_db:cluster")
        for serialize in algorithm.asPythonCommand, algorithm.asMap, algorithm.asQgisProcessCommand:
            displayed.append(str(serialize(dict(INPUT=QgsProcessingFeatureSourceDefinition(layer.id())), context)))
        answer = sorted(zip(read_column(layer, "n"), read_column(layer, "cluster_id"))), str(displayed)
        """,
        db=conninfo_to_dict(password_url),
        password=PASSWORD,
        options={"EPS": "100m", "MIN_POINTS": 5, "WHERE": "n < 130"},
    )
    assert [label for _, label in labels] == compute_expected_labels(frame[50:130]) + [None] * 20
    assert "Input parameters" in displayed and "--eps=100m" in displayed and "s3cret" not in displayed
    rerun = dbscan_db.cluster(
        password_url, '"My Shops"', eps="100m", min_points=5, where="(n >= 50\n) AND (n < 130\n)"
    )
    assert rerun.written == 0


def test_batch_dialog_writes_each_output(qgis, frame, tmp_path):
    rows = [{"EPS": eps, "MIN_POINTS": 5, "OUTPUT": str(tmp_path / f"{eps}.gpkg")} for eps in ("20m", "100m")]
    qgis(
        """
        dialog = BatchAlgorithmDialog(QgsApplication.processingRegistry().createAlgorithmById("dbscan_db:cluster"))
        dialog.execute([row | {"INPUT": layer.id()} for row in rows])
        while "Batch execution completed" not in dialog.findChild(QTextEdit, "txtLog").toPlainText():
            app.processEvents(QEventLoop.WaitForMoreEvents)
        """,
        rows=rows,
    )
    for row in rows:
        labels = gpd.read_file(row["OUTPUT"], layer=row["EPS"]).cluster_id.fillna(0)
        assert labels.tolist() == [label or 0 for label in compute_expected_labels(frame, eps=row["EPS"])]


def test_cluster_table_rejects_file_layer(qgis):
    with pytest.raises(QgisError, match="not a PostGIS table or view; use Cluster"):
        qgis("run('cluster_table', EPS='1m')")


def test_the_zip_runs_the_command_that_the_settings_name(qgis, cli, shops, tmp_path):
    assert cli("qgis", "zip", tmp_path / "p.zip").returncode == 0
    profile = tmp_path / "profiles" / "default"
    zipfile.ZipFile(tmp_path / "p.zip").extractall(profile / "python" / "plugins")
    (settings := profile / "QGIS" / "QGIS3.ini").parent.mkdir()
    (script := tmp_path / "wrapper").write_text(
        f'#!/bin/sh\nenv > {tmp_path}/env\nexec {sys.executable} -m dbscan_db "$@"'
    )
    script.chmod(0o700)

    def suggest(path):
        settings.write_text(
            f"[PythonPlugins]\ndbscan_db_provider=true\n[Processing]\nConfiguration\\DBSCAN_DB_COMMAND={path}\n"
        )
        command = [
            qgis.prefix / "bin" / "qgis_process",
            "--json",
            "run",
            "dbscan_db:suggest",
            "--",
            f"INPUT={shops}",
        ]
        environment = qgis.environment | {"QGIS_CUSTOM_CONFIG_PATH": str(tmp_path)}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    missing = suggest("")
    assert missing.returncode and "give the path of dbscan-db in Settings" in missing.stdout + missing.stderr
    assert json.loads(suggest(script).stdout)["results"]["EPS"].endswith("m")
    assert not [line for line in (tmp_path / "env").open() if line.startswith(("PYTHON", "PROJ_", "GDAL_"))]


@pytest.mark.parametrize(("name", "cut"), [("cluster_id", "cluster_id"), ("neighborhood", "neighborho")])
def test_a_shapefile_that_is_clustered_again_is_colored_by_the_new_labels(qgis, frame, tmp_path, name, cut):
    labels, colored_by = qgis(
        """
        first = run("cluster", EPS="20m", COLUMN=name, OUTPUT=directory + "/1.shp")["OUTPUT"]
        second = run("cluster", INPUT=first, EPS="100m", MIN_POINTS=5, COLUMN=name, OUTPUT=directory + "/2.shp")
        result = find_layer(second["OUTPUT"])
        answer = read_column(result, cut), list(result.renderer().usedAttributes(QgsRenderContext()))
        """,
        directory=tmp_path,
        name=name,
        cut=cut,
    )
    assert labels == compute_expected_labels(frame) and colored_by == [cut]


def test_two_outputs_cannot_share_a_file(qgis, tmp_path):
    with pytest.raises(QgisError, match="“Clusters” and “Outlines” are the same file"):
        qgis("run('cluster', EPS='1m', OUTPUT=path, OUTLINES=path)", path=tmp_path / "o.gpkg")


def load_table_layer(qgis, url, table, uri_options=""):
    """Load `table` as the variable `layer` in QGIS."""
    source = " ".join(f"{name}='{value}'" for name, value in conninfo_to_dict(url).items())
    qgis(
        "layer = QgsProject.instance().addMapLayer(QgsVectorLayer(source, 't', 'postgres'))",
        source=f'{source} key=id {uri_options} table="public"."{table}" (geom)',
    )


@pytest.mark.parametrize(
    ("only", "ids"),
    [
        ("srid=32632 type=Point", [1, 2, 3]),
        ("srid=32633 type=Point", [4]),
        ("srid=32632 type=MultiLineString", [5, 6]),
        ("srid=32632 type=Polygon", [7, 8]),
    ],
)
def test_only_the_type_and_srid_of_a_layer_are_clustered_in_its_table(qgis, conn, url, only, ids):
    shapes = ["POINT(1 1)", "MULTIPOINT(1 1)", "POINT M(1 1 1)", "POINT(1 1)", "LINESTRING(1 1,2 2)"]
    shapes += [
        "COMPOUNDCURVE((1 1,2 2))",
        "POLYGON((1 1,2 2,2 1,1 1))",
        "CURVEPOLYGON((1 1,2 2,2 1,1 1))",
        None,
    ]
    conn.execute("CREATE TABLE mixed (id int PRIMARY KEY, geom geometry)")
    conn.execute(
        """INSERT INTO mixed SELECT id, ST_GeomFromText(wkt, 32632 + (id = 4)::int)
        FROM unnest(%s::text[]) WITH ORDINALITY u (wkt, id)""",
        [shapes],
    )
    load_table_layer(qgis, url, "mixed", only)
    displayed = qgis(
        "run('cluster_table', EPS='9m', MIN_POINTS=1); answer = sorted(read_column(layer, 'id'))"
    )
    labeled = conn.execute("SELECT array_agg(id ORDER BY id) FROM mixed WHERE cluster_id > 0").fetchone()[0]
    assert labeled == displayed == ids


@pytest.mark.parametrize("kind", ["geometry", "geography"])
def test_declared_geometry_type_adds_no_filter(qgis, conn, url, kind):
    conn.execute(f"CREATE TABLE typed (id int PRIMARY KEY, geom {kind}(PointZ, 4326))")
    conn.execute("INSERT INTO typed VALUES (1, 'SRID=4326;POINT(8 47 1)'), (2, NULL)")
    load_table_layer(qgis, url, "typed", "srid=4326 type=PointZ")
    assert qgis("answer = run('cluster_table', EPS='9m')['SKIPPED']") == 1


def test_field_names_invalid_in_geopackage_are_renamed(qgis):
    names, rows = qgis("""
        fields = "field=geom:string&field=a:int&field=A:int&field=A_2:int&field=two  words:int"
        layer = QgsProject.instance().addMapLayer(QgsVectorLayer(f"Point?crs=EPSG:32632&{fields}", "m", "memory"))
        for k in range(5):
            feature = QgsFeature(layer.fields())
            feature.setAttributes(["text", 7, k % 2, 8, 9])
            feature.setGeometry(QgsGeometry.fromWkt(f"POINT({k} 0)"))
            layer.dataProvider().addFeature(feature)
        layer.selectByIds([1, 2, 3, 4])
        source = QgsProcessingFeatureSourceDefinition(layer.id(), True)
        result = find_layer(run("cluster", INPUT=source, EPS="9m", MIN_POINTS=2, GROUP_BY=["A", "two  words"])["OUTPUT"])
        answer = result.fields().names(), [feature.attributes() for feature in result.getFeatures()]
    """)
    assert names[1:6] == ["geom", "a", "A_3", "A_2", "two words"]
    assert sorted(row[1:6] for row in rows) == [["text", 7, odd, 8, 9] for odd in (0, 0, 1, 1)]
    assert len({row[6] for row in rows}) == len({(row[3], row[6]) for row in rows}) == 2


def test_a_second_geometry_column_becomes_text(qgis, conn, url):
    conn.execute("""CREATE TABLE two AS SELECT id, ST_Point(id, id % 3, 32632)::geometry(Point, 32632) AS geom,
        ST_Point(8.5, 47, 4326) AS g2, ST_Point(8, 47, 4326)::geography AS g3, ARRAY[id] AS list,
        ARRAY['a'] AS words, '{"a": 1}'::jsonb AS doc, 'a'::bytea AS raw, interval '1 day' AS span,
        time '12:00' AS noon, true AS yes FROM generate_series(1, 30) id""")
    load_table_layer(qgis, url, "two")
    conn.execute("CREATE TABLE one AS TABLE two; ALTER TABLE one DROP g2, DROP g3")
    code = """
        run("suggest")
        row = next(find_layer(run("cluster", EPS="9m")["OUTPUT"]).getFeatures())
        answer = {name: str(value) for name, value in row.attributeMap().items()}
    """
    attributes = qgis(code)
    load_table_layer(qgis, url, "one")
    assert attributes == qgis(code) | {"g2": "Point (8.5 47)", "g3": "POINT(8 47)"}


def test_a_rejected_password_is_not_cached(qgis, password_url):
    errors, cached = qgis(
        """
        uri = QgsDataSourceUri()
        uri.setConnection(db["host"], db.get("port", ""), db["dbname"], "gis", "")
        uri.setDataSource("public", "My Shops", "geom")
        realm, errors, cached = uri.connectionInfo(False), [], []

        class CancelingCredentials(QgsCredentials):
            def request(self, realm, username, password, message=""):
                return False, username, password

        previous, credentials = QgsCredentials.instance(), CancelingCredentials()
        credentials.setInstance(credentials)
        credentials.put(realm, "gis", password)
        layer = QgsProject.instance().addMapLayer(QgsVectorLayer(uri.uri(False), "shops", "postgres"))
        for typed in (password, "mistyped"):
            credentials.put(realm, "gis", typed)
            try:
                run("cluster_table", EPS="100m", WHERE="no_such_column")
            except QgsProcessingException as error:
                errors.append(str(error))
            cached.append(credentials.get(realm, "gis", "")[0])
        credentials.setInstance(previous)
        answer = errors, cached
        """,
        db=conninfo_to_dict(password_url),
        password=PASSWORD,
    )
    assert "no_such_column" in errors[0] and "password authentication failed" in errors[1]
    assert cached == [True, False]


def read_styles(path):
    with closing(sqlite3.connect(path)) as database:
        return sorted(database.execute("SELECT f_table_name, styleName FROM layer_styles"))


def test_output_into_a_geopackage_keeps_its_other_layers_and_styles(qgis, frame, tmp_path):
    path, outlines_path = tmp_path / "city.gpkg", tmp_path / "areas.gpkg"
    for file in (path, outlines_path):
        frame[:7].to_file(file, layer="roads")
    qgis(
        """
        roads = QgsProject.instance().addMapLayer(QgsVectorLayer(path))
        roads.saveStyleToDatabase("mine", "", True, "")
        """,
        path=path,
    )
    for eps in ("20m", "100m"):
        output, labels, loaded_colors, stored_colors, road_count = qgis(
            """
            outputs = run("cluster", EPS=eps, MIN_POINTS=5, OUTPUT=path, OUTLINES=outlines_path)
            result = find_layer(outputs["OUTPUT"])
            answer = outputs["OUTPUT"], read_column(result, "cluster_id"), render_colors(result)
            answer += render_colors(QgsVectorLayer(outputs["OUTPUT"])), len(read_column(roads, "n"))
            QgsProject.instance().removeMapLayers([result.id(), find_layer(outputs["OUTLINES"]).id()])
            """,
            eps=eps,
            path=path,
            outlines_path=outlines_path,
        )
        assert (output, labels, road_count) == (
            f"{path}|layername=city",
            compute_expected_labels(frame, eps=eps),
            7,
        )
    assert_colored(loaded_colors)
    assert_colored(stored_colors)
    assert set(gpd.list_layers(path).name) == {"roads", "city", "layer_styles"}
    assert set(gpd.list_layers(outlines_path).name) == {"roads", "areas", "areas_centers", "layer_styles"}
    assert read_styles(path) == [("city", "clusters"), ("roads", "mine")]
    for file in (path, outlines_path):
        assert gpd.read_file(file, layer="roads").n.tolist() == [*range(7)]
    assert gpd.read_file(path, layer="city", bbox=(7, 46, 9, 48)).shape[0] == 150


def test_rerun_into_same_geopackage_returns_same_output_value(qgis, frame, tmp_path):
    path = tmp_path / "result.gpkg"
    for eps in ("20m", "100m"):
        code = "answer = run('cluster', EPS=eps, MIN_POINTS=5, OUTPUT=path)['OUTPUT']"
        assert qgis(code, eps=eps, path=path) == str(path)
    labels = gpd.read_file(path, layer="result").cluster_id.fillna(0)
    assert labels.tolist() == [label or 0 for label in compute_expected_labels(frame)]


def test_output_into_a_named_layer_keeps_the_other_layers(qgis, frame, tmp_path):
    frame[:7].to_file(path := tmp_path / "city.gpkg", layer="roads")
    qgis(
        "run('cluster', EPS='100m', OUTPUT=destination)",
        destination=f"ogr:dbname='{path}' table=\"result\" (geom)",
    )
    assert [len(gpd.read_file(path, layer=name)) for name in ("roads", "result")] == [7, 150]


def test_a_failed_update_of_a_geopackage_changes_nothing(qgis, frame, tmp_path):
    path = tmp_path / "city.gpkg"
    qgis(
        "run('cluster', EPS='20m', OUTPUT=path); QgsProject.instance().removeMapLayer(find_layer(path))",
        path=path,
    )
    before = gpd.read_file(path, layer="city")
    with closing(sqlite3.connect(path)) as database:
        database.execute(
            "CREATE TRIGGER t BEFORE INSERT ON layer_styles BEGIN SELECT raise(ABORT, 'read-only styles'); END"
        )
    with pytest.raises(QgisError, match=r"city\.gpkg cannot be updated \(.*read-only styles"):
        qgis("run('cluster', EPS='100m', OUTPUT=path)", path=path)
    pd.testing.assert_frame_equal(gpd.read_file(path, layer="city"), before)
    assert read_styles(path) == [("city", "clusters")]


def test_a_field_with_a_comma_is_not_read_as_several_fields(qgis):
    qgis("layer.addExpressionField('1', QgsField('n,kind', QMetaType.Type.Int))")
    with pytest.raises(QgisError):
        qgis("run('cluster', EPS='1m', GROUP_BY=['n,kind'])")
    assert "cannot take the field n,kind, whose name has a comma" in qgis("answer = log.textLog()")

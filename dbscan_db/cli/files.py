"""The `load` and `export` commands."""

from typing import Any

import click

import dbscan_db
from dbscan_db.cli.shell import (
    db_option,
    declare_flag,
    print_result,
    register_command,
    resolve_database,
    table_argument,
)
from dbscan_db.cli.sources import format_location, reading_options, resolve_source
from dbscan_db.formats import block_imports
from dbscan_db.units import format_count


@register_command()
@click.argument("file", help="CSV, a workbook, GeoJSON, GeoPackage, Shapefile, Parquet and more.")
@click.argument("table", help="The new table, as name or schema.name.")
@click.option("--to-srid", type=int, metavar="N", help="Transform the shapes to this SRID.")
@declare_flag("--overwrite", "Replace the table if it exists.")
@reading_options
@db_option
def load(file: str, table: str, db: str | None, as_json: bool, **options: Any) -> None:
    """Load a file into a new table with a key and a spatial index."""
    block_imports("pandas", "geopandas")
    provided_options = {name: value for name, value in options.items() if value is not None}
    result = dbscan_db.load(file, table, db=resolve_database(db), **provided_options)
    lines = [
        f"Loaded {format_count(result.rows, 'row')} into {result.table} ({result.database})",
        f"  key       {result.key}",
        f"  geometry  {f'geom, {result.geometry}' if result.geometry else 'none'}",
        f"  columns   {', '.join(f'{name} ({sql_type})' for name, sql_type in result.columns.items())}",
        f"  took      {result.seconds:.2f} s",
    ]
    print_result(as_json, result.as_dict(), "\n".join(lines))


@register_command()
@table_argument
@click.argument("file", help="Ending in .gpkg, .geojson, .csv, .tsv, .parquet, .fgb, .shp or .zip.")
@click.option("--column", metavar="NAME", help="A label column that must be there.")
@click.option("--into", metavar="TABLE", help="A table of labels to join to the rows.")
@click.option("--geom", metavar="COL", help="The geometry column, if there are several.")
@click.option(
    "--summary", metavar="TABLE", help="A summary, to add its outlines and centers to a GeoPackage."
)
@click.option("--name-column", metavar="COL", help="Names in the summary or the hot spots, for QGIS to show.")
@declare_flag("--overwrite", "Replace the file if it exists.")
@db_option
def export(table: str, file: str, db: str | None, as_json: bool, **options: Any) -> None:
    """Write a table or view, with its labels, to a file."""
    source, url = resolve_source(table, None, db, prefer_table=True)
    result = dbscan_db.export(source, file, db=url, **options)
    text = f"Exported {format_count(result.rows, 'row')} of {format_location(result.table, result.database)}"
    text += f" to {result.file} in {result.seconds:.2f} s"
    print_result(as_json, result.as_dict(), text)

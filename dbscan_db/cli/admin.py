"""The commands that set dbscan_db up: `db`, `extension` and `demo`."""

import click

from dbscan_db import jobs, progress
from dbscan_db.cli.cluster import format_result
from dbscan_db.cli.shell import app, db_option, print_result, register_command, resolve_database
lazy from dbscan_db import embedded
lazy from dbscan_db.demo import CREDIT, TABLE, Region
lazy from dbscan_db.demo import demo as run_demo
lazy from dbscan_db.extension import install as extension_files

db_app = click.Group("db", help="Look after the database.")
app.add_command(db_app)


@register_command(db_app)
def start(as_json: bool) -> None:
    """Start the embedded server and print its URL."""
    server_url = embedded.start()
    print_result(as_json, {"url": server_url, "running": True}, server_url)


@register_command(db_app)
def stop(as_json: bool) -> None:
    """Stop the embedded server. Its data stays."""
    stopped = embedded.stop()
    text = "The embedded server " + ("has stopped; its data stays." if stopped else "was not running.")
    print_result(as_json, {"stopped": stopped}, text)


@register_command(db_app)
def url(as_json: bool) -> None:
    """Print the embedded server's URL."""
    server_url, running = embedded.url(), embedded.running()
    if not running:
        progress.log.warning("The embedded server is not running; dbscan-db db start starts it.")
    print_result(as_json, {"url": server_url, "running": running}, server_url)


@register_command(db_app)
@db_option
def upgrade(db: str | None, as_json: bool) -> None:
    """Make the schema that holds saved jobs, or bring it up to date."""
    version = jobs.upgrade(resolve_database(db))
    print_result(as_json, {"version": version}, f"The schema dbscan_db is at version {version}.")


@register_command(db_app)
@db_option
def uninstall(db: str | None, as_json: bool) -> None:
    """Remove all jobs, their history, their triggers and their schema. The labels stay."""
    removed = jobs.uninstall(resolve_database(db))
    text = "Removed all jobs and their schema; the labels stay." if removed else "There is nothing to remove."
    print_result(as_json, {"removed": removed}, text)


extension_app = click.Group("extension", help="Let a server call dbscan_db from SQL.")
app.add_command(extension_app)

_pg_config_option = click.option(
    "--pg-config", default="pg_config", show_default=True, metavar="PATH", help="The server's pg_config."
)


@register_command(extension_app, "install")
@_pg_config_option
def install_extension(pg_config: str, as_json: bool) -> None:
    """Write the extension's files to the directories of this machine's PostgreSQL."""
    directory = extension_files.install(pg_config)
    text = (
        f"Installed in {directory}. In each database, a superuser now runs: CREATE EXTENSION dbscan_db CASCADE;\n"
        "Where an earlier version is in use: ALTER EXTENSION dbscan_db UPDATE;"
    )
    print_result(as_json, {"folder": directory, "version": extension_files.get_package_version()}, text)


@register_command(extension_app, "uninstall")
@_pg_config_option
def uninstall_extension(pg_config: str, as_json: bool) -> None:
    """Remove the extension's files. Labels stay."""
    removed = extension_files.uninstall(pg_config)
    text = "Removed the files. In each database that has it, run: DROP EXTENSION dbscan_db;"
    print_result(as_json, {"removed": removed}, text if removed else "There is nothing to remove.")


@register_command()
@click.option("--table", metavar="NAME", help="The table to make: dbscan_db_demo by default.")
@click.option("--output", "-o", "file", metavar="FILE", help="The report: dbscan_db_demo.html by default.")
@click.option("--db", metavar="URL", help="By default the embedded server.")
def demo(table: str | None, file: str | None, db: str | None, as_json: bool) -> None:
    """Cluster the world's towns and draw a map."""
    # The environment may name a production database, which a demo must not write to.
    url = embedded.start() if db is None else resolve_database(db)
    demo_result = run_demo(url, TABLE if table is None else table, file)
    parts = (
        format_result(demo_result.result),
        _format_regions(demo_result.largest),
        f"Open the map: {demo_result.report.as_uri()}",
        CREDIT,
    )
    print_result(as_json, demo_result.as_dict(), "\n\n".join(parts))


def _format_regions(regions: list[Region]) -> str:
    lines = [f"  {r.cluster_id:>7}  {r.places:>6,}  {r.town}, {r.country}" for r in regions]
    return "\n".join(["The largest clusters", "  cluster  places  around", *lines])

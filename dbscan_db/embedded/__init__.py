"""An embedded PostgreSQL with PostGIS that needs no Docker, root access or configuration."""

from dbscan_db.embedded.directories import get_data_directory
from dbscan_db.embedded.server import Server, temporary_server

__all__ = ["Server", "running", "start", "stop", "temporary_server", "url"]


def start() -> str:
    """Start the user's server unless it is running. The server outlives this process.

    The first start downloads PostgreSQL and PostGIS.

    Returns
    -------
    str
        The server's connection URL.

    Raises
    ------
    Error
        If the platform is unsupported, or the download or the start fails.

    Examples
    --------
    >>> url = dbscan_db.embedded.start()
    """
    return Server(get_data_directory(), extension=True).start()


def stop() -> bool:
    """Stop the user's server, keeping its data.

    Returns
    -------
    bool
        False if the server was not running.

    Examples
    --------
    >>> dbscan_db.embedded.stop()
    """
    return Server(get_data_directory()).stop()


def running() -> bool:
    """Check whether the user's server is running.

    Returns
    -------
    bool
        True if any of its processes is alive.

    Examples
    --------
    >>> dbscan_db.embedded.running()
    """
    return Server(get_data_directory()).running


def url() -> str:
    """Return the URL of the user's server, without starting it.

    Returns
    -------
    str
        The connection URL, whether or not the server is running.

    Examples
    --------
    >>> psycopg.connect(dbscan_db.embedded.url())
    """
    return Server(get_data_directory()).url

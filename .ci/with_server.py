"""Run a command with DBSCAN_DB_TEST_URL set to a temporary server: with_server.py BIN_DIRECTORY COMMAND [ARG ...]."""

import os
import subprocess
import sys
from pathlib import Path

from dbscan_db.embedded import temporary_server

if __name__ == "__main__":
    with temporary_server(programs=Path(sys.argv[1]), settings={"fsync": "off"}) as server:
        sys.exit(subprocess.call(sys.argv[2:], env=os.environ | {"DBSCAN_DB_TEST_URL": server.url}))

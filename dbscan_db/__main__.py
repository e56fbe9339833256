"""The entry point of `python -m dbscan_db`."""

from dbscan_db.cli import main

main()

"""The PostgreSQL extension behind CREATE EXTENSION dbscan_db.

A SQL function calls `relay.py`, which runs in the backend's own Python. That starts `child.py` under this
package's interpreter, and runs the child's statements through SPI, as the caller and in its transaction.
"""

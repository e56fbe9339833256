"""Benchmarks of dbscan_db against peer implementations. `python -m benchmarks --help` lists the suites."""

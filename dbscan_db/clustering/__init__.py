"""A source with its labels: computing, loading and publishing a clustering."""

lazy from dbscan_db.clustering.base import Clustering, compute_clustering
lazy from dbscan_db.clustering.records import build_attrs
lazy from dbscan_db.clustering.stored import load_clustering

__all__ = ["Clustering", "build_attrs", "compute_clustering", "load_clustering"]

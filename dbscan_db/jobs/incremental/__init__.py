"""Incremental runs, which repair only the clusters that changed rows affect."""

"""Parameter selection, quality measures, prediction, summaries and hot spots, on any source."""

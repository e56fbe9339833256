"""Writing labels and summaries while other sessions use the table."""

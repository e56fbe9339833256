"""Reading a table's rows, and neighbor queries in PostGIS."""

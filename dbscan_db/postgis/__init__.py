"""PostGIS access: the catalog, reading, range queries and writing."""

-- name: select_comment
SELECT obj_description($1::oid, 'pg_class') AS comment;

-- name: create_table
CREATE TABLE {table} (
    id integer NOT NULL,
    name text NOT NULL,
    country text NOT NULL,
    population bigint NOT NULL,
    geom {postgis}.geometry(Point, 4326) NOT NULL);

-- name: copy_rows
COPY {table} FROM STDIN;

-- name: finalize_table
-- Indexes are faster to build after the rows are loaded.
ALTER TABLE {table} ADD PRIMARY KEY (id);
CREATE INDEX ON {table} USING gist (geom);
COMMENT ON TABLE {table} IS {mark};
ANALYZE {table};

-- name: select_largest_clusters
-- The clusters by number of places, each named after its most populous one.
SELECT cluster_id,
    (array_agg(name ORDER BY population DESC, id))[1] AS town,
    (array_agg(country ORDER BY population DESC, id))[1] AS country,
    count(*) AS places
FROM {table}
WHERE cluster_id IS NOT NULL
GROUP BY cluster_id
ORDER BY places DESC, cluster_id;

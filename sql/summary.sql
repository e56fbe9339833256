-- name: gather_chunks
-- Aggregates and packed geometries for each chunk of a cluster. Sorted, so that no sum depends on the plan.
SELECT __label, __chunk, {values}
FROM (SELECT __label, coalesce(abs(hashint8(__id) % __chunk_count), 0) AS __chunk, __id, __role = 'core' AS __core {inputs}
    FROM {rows} r JOIN {members} m USING (__id)
    LEFT JOIN (SELECT __label, count(*) / {max_rows} + 1 AS __chunk_count FROM {members} m
        GROUP BY __label HAVING count(*) > {max_rows}) large USING (__label)
    ORDER BY __label, __chunk, __id) r
GROUP BY __label, __chunk {group};

-- name: disable_compression
ALTER TABLE {chunks} ALTER ids SET STORAGE EXTERNAL, ALTER xy SET STORAGE EXTERNAL, ALTER wkb SET STORAGE EXTERNAL;

-- name: packed_geometry_columns
count({shape}) AS shape_count, string_agg(int8send(__id), '') FILTER (WHERE {shape} IS NOT NULL) AS ids,
    string_agg(point_send({center}::point), '') AS xy, string_agg({wkb}, '') AS wkb

-- name: shape_if_usable
CASE WHEN {postgis}.ST_SRID({shape}) = {srid} AND {usable} THEN {shape} END

-- name: linearized_shape
{postgis}.ST_ForceSFS({postgis}.ST_Force2D({shape}))

-- name: geodesic_segments
{postgis}.ST_Segmentize({shape}::{postgis}.geography, 1000)::{postgis}.geometry

-- name: planar_segments
{postgis}.ST_Segmentize({shape}, 10000)

-- name: transformed_shape
{postgis}.ST_Transform({shape}, {srid})

-- name: centroid
{postgis}.ST_Centroid(CASE WHEN {wraps} AND {postgis}.ST_XMax({shape}) - {postgis}.ST_XMin({shape}) > 180
    THEN {postgis}.ST_ShiftLongitude({shape}) ELSE {shape} END)

-- name: open_batches
-- The chunks in batches of about {bytes} bytes; with {split_only}, only those of clusters that have several.
-- A sum of bigints is a numeric, on which / keeps the fraction, so div is used.
DECLARE {cursor} NO SCROLL CURSOR FOR
SELECT array_agg(__label) AS labels, array_agg(shape_count) AS sizes, array_agg(whole) AS whole,
    string_agg(ids, '') AS ids, string_agg(xy, '') AS xy, string_agg(wkb, '') AS wkb
FROM (SELECT __label, shape_count, ids, xy, CASE WHEN NOT {split_only} THEN wkb END AS wkb,
        count(*) OVER (PARTITION BY __label) = 1 AS whole,
        div(sum(24 * shape_count + coalesce(octet_length(wkb), 0) + {chunk_overhead_bytes}) OVER (ORDER BY __label, __chunk), {bytes}) AS batch
    FROM {chunks} WHERE shape_count > 0 AND (NOT {split_only} OR __label IN (SELECT __label FROM {chunks} WHERE __chunk > 0))
    ORDER BY batch, __label, __chunk) p
GROUP BY batch;

-- name: combine_chunks
SELECT __label, {values} FROM {chunks} GROUP BY __label {group};

-- name: fill_counts
INSERT INTO {counts} SELECT * FROM unnest($1::int8[], $2::int8[], $3::int8[]);

-- name: select_outlines
SELECT __label, {postgis}.ST_GeomFromWKB(center, {srid}) AS center, {postgis}.ST_GeomFromWKB(outline, {srid}) AS outline,
    area, west, south, east, north, width, __id
FROM {outlines};

-- name: select_aggregates
-- Sorted, so that no value depends on the plan.
SELECT __label, {values}
FROM (SELECT r.*, m.__label FROM {rows} r JOIN {members} m USING (__id) ORDER BY m.__label, r.__id) {alias}
GROUP BY __label;

-- name: aggregate_in_parentheses
SELECT ({condition}) FROM {tables} GROUP BY () LIMIT 0;

-- name: aggregate_in_case
SELECT CASE WHEN true THEN {condition} END FROM {tables} GROUP BY () LIMIT 0;

-- name: get_type_name
-- Returns no row for a type that no column can have, such as an anonymous record.
SELECT format_type(oid, -1) AS name FROM pg_type WHERE oid = $1::int8::oid AND typtype <> 'p';

-- name: ewkb
{postgis}.ST_AsEWKB({shape}) AS {shape}

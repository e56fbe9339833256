-- name: measure_rows
-- A row is sampled with a probability proportional to its size, so the sample estimates the distribution of bytes.
SELECT count(*) AS usable, sum(bytes) AS total,
    ARRAY[min(west), min(south), max(east), max(north)] AS extent,
    max(breadth) FILTER (WHERE breadth <= max_extent) AS max_breadth,
    {fields}
FROM (SELECT *, greatest(east - west, north - south) AS breadth, {max_extent} AS max_extent,
        (hashint8extended(__id, 1) & 4294967295) < bytes * (4294967296 / {bytes_per_sample}) AS sampled
    FROM ({sizes}) sized) measured;

-- name: point_sizes
SELECT __id, p[0] AS west, p[1] AS south, p[0] AS east, p[1] AS north, {row_bytes} AS bytes
FROM (SELECT __id, {geometry}::point AS p FROM {rows} r WHERE __usable OFFSET 0) points

-- name: shape_sizes
SELECT __id, {postgis}.ST_XMin({geometry}) AS west, {postgis}.ST_YMin({geometry}) AS south,
    {postgis}.ST_XMax({geometry}) AS east, {postgis}.ST_YMax({geometry}) AS north,
    {row_bytes} + {factor} * {postgis}.ST_MemSize({geometry}) AS bytes
FROM {rows} r WHERE __usable OFFSET 0

-- name: point_in_box
{postgis}.ST_DWithin(__stored::{postgis}.geometry, {postgis}.ST_MakeEnvelope({west}, {south}, {east}, {north}, {srid}), 0)

-- name: shape_in_box
__stored::{postgis}.geometry OPERATOR({postgis}.&&) {postgis}.ST_MakeEnvelope({west}, {south}, {east}, {north}, {srid})

-- name: chunk_condition
{window} AND abs(hashint8(__id) % {chunks}) = {chunk}

-- name: assign_borders
-- Each deferred row joins the nearest core among its candidates, or is noise. An id of 0 was staged as NULL.
INSERT INTO {rows}
SELECT DISTINCT ON (1) coalesce(o.__label, 0), c.__label, CASE WHEN c.__id IS NULL THEN 'noise' ELSE 'border' END
FROM {candidates} o LEFT JOIN {rows} c ON c.__id = o.__id AND c.__role = 'core'
ORDER BY 1, c.__id IS NULL, o.__distance, c.__id;

-- name: select_fragments
-- Fragment 0 collects the rows that are in no fragment.
SELECT coalesce(__label, 0) AS fragment,
    coalesce(min(__id) FILTER (WHERE __role = 'core'), 0) AS first_core,
    count(*) AS size,
    count(*) FILTER (WHERE __role = 'core') AS cores,
    count(*) FILTER (WHERE __role = 'skipped') AS skipped
FROM {rows} GROUP BY __label;

-- name: select_links
SELECT DISTINCT g.__label AS halo_fragment, r.__label AS home_fragment FROM {halo_cores} g JOIN {rows} r USING (__id);

-- name: no_labels
(SELECT 0::int8 AS __id, 0::int8 AS __label, '' AS __role WHERE false)

-- name: count_overlaps
SELECT p.__label AS old, coalesce(r.__label, 0) AS fragment, count(*) AS shared
FROM {previous} p LEFT JOIN {rows} r USING (__id)
WHERE p.__label > 0
GROUP BY 1, 2;

-- name: select_labels
-- A fragment with no id belongs to a cluster below min_cluster_size.
SELECT r.__id, n.__label, CASE WHEN r.__label IS NOT NULL AND n.__label IS NULL THEN 'noise' ELSE r.__role END AS __role
FROM {rows} r LEFT JOIN {fragment_ids} n ON n.__id = r.__label;

-- name: stage_changes
INSERT INTO {changed}
SELECT __id, l.__label, l.__role
FROM ({labels}) l FULL JOIN {previous} p USING (__id)
WHERE l.__label IS DISTINCT FROM p.__label {or_role};

-- name: create_scratch
CREATE SCHEMA {schema};
CREATE UNLOGGED TABLE {schema}.done (tile int8 PRIMARY KEY);

-- name: stop_workers
-- Their open transactions would block the DROP.
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = {name} AND datname = current_database() AND usename = current_user;

-- name: drop_scratch
DROP SCHEMA IF EXISTS {schema} CASCADE;

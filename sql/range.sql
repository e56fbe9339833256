-- name: query_by_index
-- The range query for the seeds $1. OFFSET 0 keeps the planner to one index search for each seed.
SELECT a.__id AS seed, neighbors.*
FROM (SELECT a.*, {window} AS __window
    FROM unnest($1::int8[]) AS __seeds (__seed) JOIN {seeds} a ON a.__id = __seed OFFSET 0) a,
LATERAL (SELECT b.__id AS neighbor, {distance} AS distance FROM {rows} b WHERE {conditions} OFFSET 0) neighbors
LIMIT $2::int8;

-- name: query_by_predicate
-- With no distance to search by, the planner joins as it can: by an index, a hash, or row against row.
SELECT a.__id AS seed, b.__id AS neighbor, {distance} AS distance
FROM {seeds} a, {rows} b
WHERE a.__id = ANY ($1::int8[]) AND {conditions}
LIMIT $2::int8;

-- name: query_by_predicate_in_groups
-- {conditions} compares groups with IS NOT DISTINCT FROM, which cannot be hashed. The first branch adds =, which can,
-- and the second takes the rows with a NULL group, which = leaves out.
SELECT a.__id AS seed, b.__id AS neighbor, {distance} AS distance
FROM {seeds} a, {rows} b
WHERE a.__id = ANY ($1::int8[]) AND ({a_groups}) = ({b_groups}) AND {conditions}
UNION ALL SELECT a.__id, b.__id, {distance}
FROM {seeds} a, {rows} b
WHERE a.__id = ANY ($1::int8[]) AND num_nulls({a_groups}) > 0 AND num_nulls({b_groups}) > 0 AND {conditions}
LIMIT $2::int8;

-- name: verify_pairs
-- Which of the pairs ($1[i], $2[i]) are neighbors. Their rows are fetched and converted once.
WITH __a AS MATERIALIZED {seeds}, __b AS MATERIALIZED {rows}
SELECT a.__id AS seed, b.__id AS neighbor, {distance} AS distance
FROM unnest($1::int8[], $2::int8[]) AS __pairs (__first, __second)
JOIN __a a ON a.__id = __first
JOIN __b b ON b.__id = __second
WHERE CASE WHEN a.__id = __first AND b.__id = __second THEN {conditions} END;

-- name: spatial_order
-- PostGIS sorts geometries along a Hilbert curve.
(SELECT __id FROM {rows} r WHERE __usable ORDER BY __shape::{postgis}.geometry) ordered

-- name: lonlat_boxes
-- The boxes in degrees that hold everything within an angle of a point: two across the antimeridian.
ARRAY(
    SELECT {postgis}.ST_MakeEnvelope(x + shift - half_width, y - half_height, x + shift + half_width, y + half_height, {srid})
    FROM (SELECT x, y, degrees({angle}) AS half_height,
            CASE WHEN abs(y) + degrees({angle}) >= 90 THEN 720 ELSE asind(least(sin({angle}) / cosd(y), 1)) END AS half_width
        FROM {postgis}.ST_X(a.__stored) x, {postgis}.ST_Y(a.__stored) y OFFSET 0) extent,
        (VALUES (0), (360), (-360)) AS shifts (shift)
    WHERE shift = 0 OR half_width < 720 AND abs(x + shift) - half_width <= 180.001)

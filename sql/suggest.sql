-- name: seed_sample
-- About the fraction $1 of the rows. The choice depends on their ids alone, so it is the same every time.
{rows} r WHERE __usable AND hashint8(__id) <= ($1::float8 * 2 - 1) * 2147483648.0;

-- name: nearest_pairs
-- The $2 nearest rows to each of the seeds $1, the seed among them. The index ranks by another measure
-- (in degrees, on a sphere, from one vertex), so its first rows only give a bound, which is then searched
-- for others. A bound of 0 needs no search, which could return very many duplicates.
-- No pair is measured twice: width_bucket is a binary search among the first rows.
(
    SELECT a.__id AS seed, neighbors.*
    FROM (SELECT a.*, {window} AS __window FROM (SELECT a.*, first.*
        FROM (SELECT a.*, {anchor} AS __anchor
            FROM unnest($1::int8[]) AS __seeds (__seed) JOIN {rows} a ON a.__id = __seed OFFSET 0) a,
        LATERAL (SELECT array_agg(__id) AS __first, array_agg(distance) AS __distances, max(distance) AS __bound
            FROM (SELECT b.__id, {distance} AS distance FROM (
                SELECT * FROM {rows} b WHERE b.__usable AND {conditions}
                ORDER BY b.{indexed} OPERATOR({postgis}.<->) a.__anchor LIMIT $2::int8) b
            ORDER BY 1) measured) first) a OFFSET 0) a,
    LATERAL (
        SELECT * FROM unnest(a.__first, a.__distances) AS first (neighbor, distance)
        UNION ALL SELECT b.__id, {distance} FROM {rows} b
        WHERE a.__bound > 0 AND {search} AND b.__usable AND {conditions}
            AND a.__first[width_bucket(b.__id::int8, a.__first::int8[])] IS DISTINCT FROM b.__id
        ORDER BY 2 LIMIT $2::int8) neighbors) pairs;

-- name: vertex
-- Ranking shapes by their distance from a point is far quicker than from another shape.
{postgis}.ST_GeometryN({postgis}.ST_Points(a.__shape::{postgis}.geometry), 1)::{postgis}.{type}

-- name: nearest_in_small_groups
-- The nearest rows of those seeds whose group has at most $3 rows. To find so few, the index would list the whole table.
(
    SELECT a.__id AS seed, neighbors.*
    FROM (SELECT array_agg(__id) AS __members FROM {rows} r WHERE __usable
        GROUP BY {groups} HAVING count(*) <= $3::int8) small
    CROSS JOIN unnest(__members) AS __seeds (__seed)
    JOIN unnest($1::int8[]) AS __requested (__seed) USING (__seed)
    JOIN {rows} a ON a.__id = __seed,
    LATERAL (SELECT b.__id AS neighbor, {distance} AS distance
        FROM {rows} b WHERE b.__id = ANY (__members) AND {conditions} ORDER BY 2 LIMIT $2::int8) neighbors) pairs;

-- name: measure_overlap
-- The mean number of bounding boxes that cover a point of the extent.
SELECT sum({postgis}.ST_Area({postgis}.ST_Envelope(shape)))
    / nullif({postgis}.ST_Area({postgis}.ST_Extent(shape)::{postgis}.geometry), 0) AS overlap
FROM (SELECT __stored::{postgis}.geometry AS shape FROM {rows} r WHERE __usable) shapes;

-- name: duplicate_pairs
-- Each of the seeds $1, with the first seed that is identical to it.
(SELECT __id AS seed, min(__id) OVER (PARTITION BY pg_catalog.sha256({postgis}.ST_AsBinary(__stored)) {groups}) AS neighbor
FROM unnest($1::int8[]) AS __seeds (__seed) JOIN {rows} r ON __id = __seed) pairs

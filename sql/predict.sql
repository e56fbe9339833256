-- name: transform_geometry
-- A new row's geometry, in the type and SRID of the clustered column.
CASE WHEN {usable} THEN {postgis}.ST_Transform({shape}, {srid})::{postgis}.{type} END

-- name: cast_geometry
CASE WHEN {usable} THEN {shape}::{postgis}.{type} END

-- name: count_roles
SELECT role, count(*) FROM {table} GROUP BY 1

-- name: get_inexact_text_type
-- The type and collation of the one column of a query, if different texts can be equal in it, or else NULL.
-- The query is not run.
SELECT CASE WHEN t.typname = 'citext' OR NOT c.collisdeterministic THEN
    CASE WHEN t.typname = 'citext' THEN format('%s.citext', t.typnamespace::regnamespace) ELSE 'text' END
    || format(' COLLATE %s.%I', c.collnamespace::regnamespace, c.collname)
END
FROM (SELECT ({select} LIMIT 0) AS value) query
JOIN pg_type d ON d.oid = pg_typeof(value)::oid
JOIN pg_type t ON t.oid = coalesce(nullif(d.typbasetype, 0), d.oid)
LEFT JOIN pg_collation c ON c.oid = pg_collation_for(value::text)::regcollation::oid

-- name: rank_texts
SELECT ARRAY(
    SELECT dense_rank() OVER (ORDER BY value::{type})
    FROM unnest($1::text[]) WITH ORDINALITY AS texts (value, position) ORDER BY position
)

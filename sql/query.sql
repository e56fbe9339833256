-- name: describe_types
-- For each of the types $1, with its modifier in $2: its name or that of a domain's base type, how SQL writes it,
-- and if it has a collation.
SELECT base.typname, format_type(t.oid, modifier) AS declared, t.typcollation <> 0 AS collatable
FROM unnest($1::oid[], $2::int[]) WITH ORDINALITY AS arguments (oid, modifier, ordinal)
JOIN pg_type t USING (oid) JOIN pg_type base ON base.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
ORDER BY ordinal;

-- name: select_packed_rows
-- The rows are spooled, to disk past work_mem, and are packed only if both their count and their size are within limits.
WITH __spooled AS MATERIALIZED (SELECT {used} FROM ({select}) query ({names}) LIMIT {max_rows} + 1),
    __total AS MATERIALIZED (SELECT count(*) AS row_count, coalesce(sum({size}), 0)::int8 AS byte_count FROM __spooled)
SELECT * FROM __total, (
    SELECT {outer} FROM (
        SELECT {inner} FROM __spooled
        WHERE (SELECT row_count <= {max_rows} AND byte_count <= {max_bytes} FROM __total) {order}) valued) packed;

-- name: packed_shapes
-- POINT EMPTY stands for NULL.
string_agg(coalesce({shape}, decode('0101000000000000000000f87f000000000000f87f', 'hex')), '') AS shapes

-- name: shape_size
-- The first 32 bytes, which hold a point, are part of the memory that is allowed for each row.
greatest({postgis}.ST_MemSize({shape}::{postgis}.geometry) - 32, 0)

-- name: value_text
-- Unlike a cast to text, this keeps the padding of char(n).
CASE WHEN num_nulls({value}) = 0 THEN concat({value}) END

-- name: microseconds
-- A timestamp as it is stored: microseconds since 2000, with the limits of a bigint for the infinities.
('x' || encode({send}({value}), 'hex'))::bit(64)::int8

-- name: rows_by_id
unnest({ids}) WITH ORDINALITY AS requested (__id, __position) JOIN {rows} USING (__id)

-- name: replace_geometry
-- The rows with another geometry. OFFSET 0 makes PostgreSQL evaluate it once per row.
(SELECT {columns}, __geometry AS __stored, __geometry AS __shape, __geometry IS NOT NULL AS __usable
FROM (SELECT {columns}, CASE WHEN __usable THEN {geometry} END AS __geometry FROM {rows} r OFFSET 0) r)

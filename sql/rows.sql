-- name: in_parentheses
SELECT FROM {tables} WHERE ({condition}) LIMIT 0;

-- name: in_case
SELECT FROM {tables} WHERE CASE WHEN {condition} THEN true END LIMIT 0;

-- name: probe_generated_column
CREATE TEMPORARY TABLE {alias} (LIKE {table}, __trial boolean GENERATED ALWAYS AS ({condition}) STORED);

-- name: time_condition
b.__time <= a.__time + {span}::interval AND a.__time <= b.__time + {span}::interval

-- name: symmetric_predicate
-- The subquery swaps the two names. The first half stands outside it, where an index can serve it.
{predicate} AND (SELECT {predicate} FROM (SELECT a.*) b, (SELECT b.*) a)

-- name: validate_rows
-- The number of rows, and for each row check the key of a row that fails it.
SELECT count(*) AS rows, ARRAY[{invalid_keys}]::text[] AS invalid_keys, {size} AS size, {key_length} AS key_length
FROM ({select}) r;

-- name: geometry_bytes
sum({postgis}.ST_MemSize(__stored::{postgis}.geometry))

-- name: key_length
-- Text is sent in the client's encoding, and sorted in the server's.
CASE WHEN pg_client_encoding() = getdatabaseencoding() THEN max({length}) ELSE 'Infinity'::float8 END

-- name: first_invalid_key
min(concat_ws(', ', {key})) FILTER (WHERE CASE WHEN {condition} THEN __usable END)

-- name: find_key_violation
SELECT concat_ws(', ', {key}) AS key, num_nulls({key}) > 0 AS missing
FROM {table} WHERE {where}
GROUP BY {key} HAVING count(*) > 1 OR num_nulls({key}) > 0
LIMIT 1;

-- name: can_copy
SELECT has_database_privilege(current_database(), 'TEMPORARY') AND NOT current_setting('transaction_read_only')::bool;

-- name: array_element
-- Joined, these make the text of an array with a row for each value.
convert_to(ARRAY[{value}::text]::text || ',', 'UTF8')

-- name: client_copy
-- The empty branch gives the values their columns' collations.
(SELECT {values} FROM unnest({arrays}) AS arguments ({names}) UNION ALL SELECT * FROM {rows} r WHERE false)

-- name: insert_labeled_keys
-- Labeled rows that are not being clustered get ids too, below zero, so that their labels can be cleared.
INSERT INTO {copy} (__id, {key_names})
SELECT -row_number() OVER (), {key_names}
FROM ({labeled}) o
WHERE NOT EXISTS (SELECT FROM {copy} c WHERE {same_key});

-- name: rows_with_ids
(SELECT c.__id, o.* FROM ({keyed}) o JOIN {rows} c USING ({key}))

-- name: rows_with_client_ids
(SELECT coalesce(c.__id, -row_number() OVER ()) AS __id, o.* FROM ({keyed}) o LEFT JOIN {rows} c USING ({key}))

-- name: sample_corners
-- The lower left corners of some rows, as pairs of x and y.
SELECT string_agg(point_send((shape::box)[1]), '') AS corners
FROM (SELECT __stored::{postgis}.geometry AS shape FROM ({select} OFFSET 0) r WHERE __usable) sampled;

-- name: get_table_size
SELECT pg_relation_size($1::text::regclass) / current_setting('block_size')::int AS pages,
    pg_table_size($1::text::regclass) AS size;

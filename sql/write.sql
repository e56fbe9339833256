-- name: select_labeled
SELECT {key}, {values} FROM {table} WHERE {where};

-- name: label_number
CASE WHEN __label > 0 THEN __label WHEN __label IS NULL THEN 0 ELSE -1 END

-- name: role_number
CASE __role::text WHEN 'core' THEN 1 WHEN 'border' THEN 2 WHEN 'noise' THEN 3 WHEN 'skipped' THEN 4
    ELSE CASE WHEN __role IS NULL THEN 0 ELSE -1 END END

-- name: insert_by_position
-- The arrays start after the id $1. $2 has one more than each role's number, or 0 for a row that is left out.
INSERT INTO {table}
SELECT {key}, nullif(($3::int8[])[ordinal], 0), (ARRAY['core', 'border', 'noise', 'skipped'])[($2::int8[])[ordinal] - 1] {measures}
FROM (SELECT {key}, __id - $1::int8 AS ordinal FROM {copy}) c
WHERE ($2::int8[])[ordinal] > 0;

-- name: measure_at_position
, nullif(({values}::float8[])[ordinal], 'NaN')

-- name: unnested_changes
(SELECT {key}, nullif(label, 0) AS __label, (ARRAY['core', 'border', 'noise', 'skipped'])[role] AS __role {measures}
FROM unnest({keys}, $1::int8[], $2::int8[] {arrays}) AS changes ({key}, label, role {names}))

-- name: omit_filtered_rows
-- The labeled rows, without those that are in the source but fail its filter.
SELECT * FROM ({labeled}) o
WHERE NOT EXISTS (SELECT FROM (SELECT {key} FROM {source} WHERE {where} IS NOT TRUE) r WHERE {same_key});

-- name: create_inputs_view
CREATE TEMPORARY VIEW {view} AS
SELECT (SELECT num_nulls({inputs}) FROM {table} WHERE {where}) AS filtered,
    (SELECT true FROM {table} a, {table} b WHERE {predicate}) AS paired;

-- name: find_dependency
-- Whether the view $1 reads the table $2, or its column $3. The dependency is direct if it names it or a column
-- generated from it, and indirect through another view, a function whose body is parsed, a whole row or a *.
WITH RECURSIVE view_rule AS (
    SELECT oid, ev_action::text LIKE '%:varattno 0 %' AS whole_rows FROM pg_rewrite WHERE ev_class = $1::text::regclass
), reached (class, id, part, named) AS (
    SELECT 'pg_rewrite'::regclass::oid, oid, 0, true FROM view_rule
    UNION
    SELECT next.* FROM reached r, LATERAL (
        SELECT refclassid, refobjid, refobjsubid, r.named AND refclassid = 'pg_class'::regclass
        FROM pg_depend
        WHERE classid = r.class AND objid = r.id AND objsubid = r.part AND (r.class <> 'pg_class'::regclass OR r.part > 0)
        UNION ALL
        SELECT 'pg_rewrite'::regclass::oid, w.oid, 0, false
        FROM pg_rewrite w JOIN pg_class c ON c.oid = w.ev_class
        WHERE r.class = 'pg_class'::regclass AND c.oid = r.id AND c.relkind = 'v'
        UNION ALL
        SELECT 'pg_attrdef'::regclass::oid, oid, 0, r.named
        FROM pg_attrdef WHERE r.class = 'pg_class'::regclass AND adrelid = r.id AND adnum = r.part) next
), ancestors AS (
    SELECT $2::oid AS oid UNION SELECT inhparent FROM pg_inherits JOIN ancestors ON inhrelid = ancestors.oid
), descendants AS (
    SELECT $2::oid AS oid UNION SELECT inhrelid FROM pg_inherits JOIN descendants ON inhparent = descendants.oid
), uses AS (
    SELECT r.*, $3::text IS NULL OR attname = $3 AS hit
    FROM reached r LEFT JOIN pg_attribute ON attrelid = r.id AND attnum = r.part
    WHERE r.class = 'pg_class'::regclass AND r.id IN (TABLE ancestors UNION TABLE descendants))
SELECT bool_or(hit AND named) AND ($3 IS NULL OR count(DISTINCT part) FILTER (WHERE named AND part > 0) < (
        SELECT count(*) FROM pg_attribute WHERE attrelid = $2 AND attnum > 0 AND NOT attisdropped)) AS direct,
    bool_or(hit OR (SELECT whole_rows FROM view_rule)) AS indirect
FROM uses;

-- name: refresh_rows
-- Rows are compared as text, because geometry's = is not exact in all versions and may be off the search path.
WITH deleted AS (
    DELETE FROM {table} t WHERE {row_filter} AND NOT EXISTS (SELECT FROM {rows} s WHERE {same_key}) AND NOT {in_use}
), ended AS (
    UPDATE {table} t SET ({ended_columns}) = ROW({ended})
    WHERE {row_filter} AND NOT EXISTS (SELECT FROM {rows} s WHERE {same_key}) AND {in_use}
        AND ROW({ended_columns})::text <> ROW({ended})::text
), changed AS (
    UPDATE {table} t SET ({columns}) = ({new}) FROM {rows} s WHERE {same_key} AND ROW({old})::text <> ROW({new})::text)
INSERT INTO {table} ({columns})
SELECT {new} FROM {rows} s WHERE NOT EXISTS (SELECT FROM {table} t WHERE {same_key})
ORDER BY {key};

-- name: delete_rows
DELETE FROM {table} t USING {staged} s WHERE {same_key} AND s.__role IS NULL AND NOT {in_use};

-- name: clear_labels
UPDATE {table} t SET ({columns}) = ({values}) FROM {staged} s WHERE {same_key} AND s.__role IS NULL AND {in_use};

-- name: upsert_labels
INSERT INTO {table} ({key}, {columns})
SELECT {key_names}, {values} FROM {staged} s WHERE __role IS NOT NULL
ON CONFLICT ({key}) DO UPDATE SET ({columns}) = ({excluded});

-- name: find_difference
SELECT true AS differs FROM {staged} s LEFT JOIN {table} t ON {same_key}
WHERE ({columns}) IS DISTINCT FROM ({values}) LIMIT 1;

-- name: stage_filled_rows
INSERT INTO {staged} ({staging_columns})
SELECT {columns} FROM {table} t WHERE num_nonnulls({filled_columns}) > 0 AND NOT EXISTS (SELECT FROM {staged} s WHERE {same_key});

-- name: select_batch_starts
-- The first ctid of each batch of $1 rows.
SELECT ctid::text FROM (SELECT ctid, row_number() OVER () AS ordinal FROM {staged}) s WHERE (ordinal - 1) % $1::int8 = 0;

-- name: update_never_locked
-- A row whose xmax is 0 has no locker. Without the CASE, the planner would expect few such rows,
-- and might scan the staged rows once for each. RETURNING shows whether a trigger altered the value.
WITH written AS (
    UPDATE {table} t SET {assignments} FROM {staged} s
    WHERE {same_key} AND CASE WHEN t.xmax = '0' THEN true END
    RETURNING {differs} AS altered)
SELECT count(*) FILTER (WHERE NOT altered) AS written_count FROM written;

-- name: update_unlocked
-- FOR NO KEY UPDATE does not block inserts into tables that reference these rows.
WITH locked AS MATERIALIZED (
    SELECT s.* FROM {staged} s JOIN {table} t ON {same_key}
    WHERE {differs}
    FOR NO KEY UPDATE OF t SKIP LOCKED
), written AS (
    UPDATE {table} t SET {assignments} FROM locked s WHERE {same_key}
    RETURNING {differs} AS altered)
SELECT (SELECT count(*) FROM locked) AS locked_count, count(*) FILTER (WHERE NOT altered) AS written_count FROM written;

-- name: stage_pending
INSERT INTO {pending} SELECT s.* FROM {staged} s JOIN {table} t ON {same_key} WHERE {differs};

-- name: count_pending
-- The number of staged rows that still differ, and the keys of a few.
SELECT count(*) OVER () AS row_count, concat_ws(', ', {key_names}) AS key
FROM {staged} s JOIN {table} t ON {same_key} WHERE {differs} LIMIT 5;

-- name: enable_row_security
ALTER TABLE {table} ENABLE ROW LEVEL SECURITY;

-- name: create_policy
-- No REVOKE affects pg_read_all_data, but policies do.
CREATE POLICY granted_roles_only ON {table} USING (NOT (SELECT pg_catalog.pg_has_role('pg_read_all_data', 'USAGE')));

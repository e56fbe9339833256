-- name: create_log
-- CASE strips domains and length limits, so that the log accepts whatever the table holds, and NULL.
CREATE {unlogged} TABLE {log} AS SELECT false AS __old, {plain} FROM {table} WITH NO DATA;

-- name: secure_log
-- Row-level security with no policy denies the access that default privileges would grant.
ALTER TABLE {log} REPLICA IDENTITY FULL, ENABLE ROW LEVEL SECURITY;

-- name: create_function
-- A cached plan may have been made for one row and then run on a million, hence no nested loops.
CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_nestloop = off SET jit = off
AS {body};

-- name: function_body
-- Whatever cannot be logged sets a sequence instead, which takes no space, never waits, and cannot fail.
-- There is no nextval here, since it would change what the application's lastval() returns.
-- An insert logs keys alone, and is the most common write, so it is not measured first.
#variable_conflict use_column
DECLARE
    __logged int8;
    __fits bool;
BEGIN
    IF pg_sequence_last_value({lost_name}) IS NOT NULL THEN
        RETURN NULL;
    ELSIF TG_NARGS > 0 THEN
        __fits := current_setting({writing}, true) = 'on';
    ELSIF TG_WHEN = 'BEFORE' THEN
        PERFORM set_config({updating}, {statement_token}, true);
        RETURN NULL;
    ELSIF TG_OP = 'INSERT' THEN
        IF TG_LEVEL = 'ROW' THEN
            INSERT INTO {log} (__old, {key_columns}) SELECT false, {key_columns} FROM (SELECT NEW.*) r;
        ELSE
            INSERT INTO {log} (__old, {key_columns}) SELECT false, {key_columns} FROM __after LIMIT {max_rows};
        END IF;
        GET DIAGNOSTICS __logged = ROW_COUNT;
        __fits := {keys_fit};
    ELSIF TG_LEVEL = 'ROW' THEN
        {log_moved};
    ELSIF TG_OP = 'DELETE' THEN
        {log_deleted};
    ELSIF {slow_to_compare} THEN
        __fits := false;
    ELSIF current_setting({writing}, true) = 'on' THEN
        {log_changed_inputs};
    ELSE
        {log_changed};
    END IF;
    IF __fits IS NOT TRUE THEN
        PERFORM setval({lost_name}, 1);
    END IF;
    RETURN NULL;
EXCEPTION WHEN OTHERS THEN
    PERFORM setval(to_regclass({lost_name}), 1);
    RETURN NULL;
END

-- name: fits_in_log
-- Reading the log's size costs more than the rest of the trigger, so the clock samples about one row in 31 for it.
-- A large row counts as many.
({rows} < {max_rows} AND ({rows} + {bytes} / 1000 <= date_part('microseconds', clock_timestamp())::int % 31
    OR pg_table_size({log_name}) + {bytes} <= {max_bytes}))

-- name: log_if_fits
-- pg_column_size reads no value that is stored out of line, so rows that do not fit are never fetched.
WITH __rows (__old, {columns}) AS MATERIALIZED ({rows} LIMIT {max_rows}),
    __room AS (SELECT {fits} FROM (SELECT count(*) AS __count, coalesce(sum({row_bytes}), 0) AS __bytes FROM __rows) r),
    __added AS (INSERT INTO {log} (__old, {columns}) SELECT * FROM __rows WHERE (TABLE __room))
SELECT * INTO __fits FROM __room

-- name: changed_rows
-- Old and new rows are not paired, and the key can change. Bytes compare exactly, whatever the type.
SELECT o.__image IS NOT NULL, {old_values_or_new_key}
FROM (SELECT record_send(ROW({image})) AS __image, {columns} FROM __before) o
FULL JOIN (SELECT record_send(ROW({image})) AS __image, {key_columns} FROM __after) n ON o.__image = n.__image
WHERE o.__image IS NULL OR n.__image IS NULL

-- name: column_image
-- A value that is stored out of line keeps its TOAST chunk id for as long as it is unchanged, so it need not be read.
pg_column_toast_chunk_id({column}), CASE WHEN pg_column_toast_chunk_id({column}) IS NULL THEN {column} END

-- name: slow_to_compare
-- Servers before PostgreSQL 17 cannot report that id, and must read large values to compare them.
(SELECT sum(__bytes) FROM (SELECT {row_bytes} AS __bytes FROM __before UNION ALL SELECT {row_bytes} FROM __after) r
    WHERE __bytes > 2000) > {max_compared_bytes}

-- name: statement_token
pg_catalog.encode(pg_catalog.timestamptz_send(pg_catalog.statement_timestamp()), 'hex')

-- name: create_statement_trigger
CREATE TRIGGER {name} AFTER {event} ON {table} {referencing} FOR EACH STATEMENT EXECUTE FUNCTION {function}({argument});

-- name: create_updating_trigger
-- A MERGE that moves a row to another partition leaves it out of the transition tables. So this trigger notes that
-- the client's statement updates a partitioned table, and the next one then logs each row that leaves or enters a partition.
CREATE TRIGGER {name} BEFORE UPDATE ON {table} FOR EACH STATEMENT EXECUTE FUNCTION {function}();

-- name: create_move_trigger
CREATE TRIGGER {name} AFTER INSERT OR DELETE ON {table}
FOR EACH ROW WHEN (pg_catalog.current_setting({updating}, true) = {statement_token}) EXECUTE FUNCTION {function}();

-- name: create_replica_trigger
-- Logical replication fires only row triggers, and runs no query. A subscription can come and go between two runs.
CREATE TRIGGER {name} AFTER INSERT OR UPDATE OR DELETE ON {table}
FOR EACH ROW WHEN (pg_catalog.current_query() IS NULL) EXECUTE FUNCTION {function}('guard');

-- name: enable_trigger
ALTER TABLE ONLY {table} ENABLE {when} TRIGGER {name};

-- name: select_triggers
-- The triggers that call the function $1, wherever they are.
SELECT t.tgrelid AS oid, n.nspname::text AS schema, c.relname::text AS table, t.tgname::text AS name,
    t.tgenabled::text AS enabled
FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE t.tgfoid = to_regproc($1)
ORDER BY t.tgnargs, c.relispartition;

-- name: select_tracked_tables
-- The tables named $1 and $2, their partitions, and their triggers that call $3.
-- A catalog row's xmin changes even if it is altered and altered back.
SELECT c.oid, n.nspname::text AS schema, c.relname::text AS table, is_output,
    c.relkind = 'r' AS leaf, c.relpersistence = 'p' AS logged,
    pg_has_role(c.relowner, 'USAGE') AS owned,
    EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = c.oid) AS subscribed,
    (SELECT min(inhparent::regclass::text) FROM pg_inherits WHERE inhrelid = c.oid AND c.oid = root) AS parent,
    concat(c.oid, ':', (SELECT min(xmin::text) FROM pg_inherits WHERE inhrelid = c.oid)) AS partitions,
    c.relfilenode::text AS files,
    (SELECT string_agg(xmin::text, ',' ORDER BY attnum) FROM pg_attribute
        WHERE attrelid = c.oid AND attnum > 0 AND c.oid = root) AS columns,
    (SELECT string_agg(concat(t.xmin, ':', p.xmin), ',' ORDER BY t.tgname)
        FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid WHERE t.tgrelid = c.oid AND p.oid = to_regproc($3)) AS triggers
FROM (VALUES (to_regclass($1), false), (to_regclass($2), true)) roots (root, is_output),
    LATERAL (SELECT root AS relid UNION SELECT relid FROM pg_partition_tree(root)) tree
JOIN pg_class c ON c.oid = tree.relid
JOIN pg_namespace n ON n.oid = c.relnamespace
ORDER BY c.oid;

-- name: select_log_status
-- The status of the log $1, the sequence $2 and the state $3. A crash or a failover empties all unlogged tables.
SELECT to_regclass($1) IS NULL OR to_regclass($2) IS NULL OR pg_sequence_last_value(to_regclass($2)) IS NOT NULL AS lost,
    EXISTS (SELECT FROM pg_class WHERE oid = to_regclass($3) AND relpersistence = 'u' AND pg_relation_size(oid) = 0) AS emptied,
    current_setting('server_version_num')::int AS server,
    (SELECT string_agg(extname || extversion, ',' ORDER BY extname) FROM pg_extension) AS extensions;

-- name: read_log
-- The transactions that this snapshot sees. Any count or clock would miss one that commits late.
SELECT count(*) AS entries, coalesce(array_agg(DISTINCT xmin::text::int8), ARRAY[]::int8[])::text AS seen FROM {log};

-- name: entry_is_visible
-- PostgreSQL looks a constant array up by hash.
xmin::text::int8 = ANY ({transactions}::int8[])

-- name: clear_log
DELETE FROM {log} WHERE {seen};

-- name: log_concurrent_inserts
-- A full run may have seen a change that stays in the log. Then the row as it is now is the version that it saw.
INSERT INTO {log} (__old, {columns})
SELECT true, {columns} FROM {table}
WHERE ({key_columns}) IN (SELECT {key_columns} FROM {log} WHERE NOT __old AND NOT {seen});

-- name: create_view
CREATE TEMPORARY VIEW {view} AS SELECT FROM {tables} WHERE {condition};

-- name: select_parse_tree
-- The server's analysis of the condition in the view named $1: the columns of $2 that it reads (all, if it takes
-- a row whole), its parse tree, and a function or operator in it that belongs to neither PostgreSQL nor an extension.
SELECT ARRAY(SELECT a.attname::text FROM pg_attribute a
        WHERE a.attrelid = $2::oid AND NOT a.attisdropped AND (
            a.attnum > 0 AND tree LIKE '%:varattno 0 %'
            OR EXISTS (SELECT FROM pg_depend d WHERE d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
                AND d.refobjid = a.attrelid AND d.refobjsubid = a.attnum))
        ORDER BY a.attnum) AS columns,
    substr(tree, strpos(tree, ':jointree')) AS tree,
    (SELECT min(pg_describe_object(d.refclassid, d.refobjid, 0)) FROM pg_depend d
        WHERE d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid AND d.refobjid >= 16384
            AND d.refclassid NOT IN ('pg_class'::regclass, 'pg_type'::regclass, 'pg_collation'::regclass)
            AND NOT EXISTS (SELECT FROM pg_depend e WHERE (e.classid, e.objid, e.deptype) = (d.refclassid, d.refobjid, 'e'))
    ) AS user_defined
FROM pg_rewrite r, CAST(r.ev_action AS text) AS tree
WHERE r.ev_class = $1::text::regclass;

-- name: select_untracked_column
-- One of the columns $2 of $1 whose changes a trigger may miss. A virtual column is NULL in transition tables,
-- and ALTER TYPE changes composite values without a write.
SELECT a.attname::text AS name, a.attgenerated NOT IN ('', 's') AS virtual
FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid LEFT JOIN pg_type element ON element.oid = t.typelem
WHERE a.attrelid = $1::oid AND a.attname = ANY ($2::text[])
    AND (a.attgenerated NOT IN ('', 's') OR 'C' IN (t.typcategory, element.typcategory));

-- name: delete_baseline
DELETE FROM dbscan_db.baselines WHERE job_id = {job};

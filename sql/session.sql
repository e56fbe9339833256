-- name: describe_server
-- The schema that holds PostGIS, which need not be on the search path. Where the server can, it is also told
-- to notice a killed client in the middle of a statement, so that it stops and releases its locks.
SELECT (SELECT n.nspname FROM pg_extension e JOIN pg_namespace n ON n.oid = e.extnamespace
        WHERE e.extname = 'postgis') AS postgis,
    CASE WHEN release >= 140000 AND version() ~ 'linux' OR release >= 150000 AND version() ~ 'darwin|bsd'
        THEN set_config('client_connection_check_interval', '250ms', true) END AS check_interval,
    release / 10000 AS postgresql, (SELECT extversion FROM pg_extension WHERE extname = 'postgis') AS postgis_version
FROM (SELECT current_setting('server_version_num')::int AS release) server;

-- name: get_settings
SELECT array_agg(name) AS names, array_agg(current_setting(name)) AS previous_values FROM pg_settings WHERE context = 'user';

-- name: restore_settings
-- Restores the settings $1 of a caller's transaction to the values $2.
SELECT count(set_config(name, value, true))
FROM unnest($1::text[], $2::text[]) AS arguments (name, value) WHERE current_setting(name) <> value;

-- name: swap_settings
-- Sets the settings $1 to the values $2 for this transaction, and returns their previous values.
WITH old AS MATERIALIZED (
    SELECT name, value, ordinal, current_setting(name) AS previous_value
    FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS arguments (name, value, ordinal))
SELECT array_agg(previous_value ORDER BY ordinal) AS previous_values, count(set_config(name, value, true)) AS changed
FROM old;

-- name: check_session_state
-- Whether this connection has changed its role, or a setting that drivers do not change by themselves.
SELECT current_user <> session_user OR EXISTS (
    SELECT FROM pg_settings
    WHERE source = 'session' AND name !~ '^(DateStyle|client_encoding|default_transaction_isolation|transaction_.*)$');

-- name: create_temporary
CREATE TEMPORARY TABLE {table} {on_commit} AS {select} WITH NO DATA;

-- name: find_idle_table
-- A temporary table with the owner and the columns of the table $1, whose name starts with $2 and ends with $3.
SELECT idle.relname::text AS name
FROM pg_class template_table JOIN pg_class idle USING (relnamespace, relowner, relkind)
WHERE template_table.oid = $1::text::regclass AND idle.relname LIKE $2::text || '%' || $3::text AND NOT idle.relhastriggers
    AND ARRAY(SELECT (attname, atttypid, atttypmod, attcollation)::text FROM pg_attribute
            WHERE attrelid = idle.oid AND attnum > 0 ORDER BY attnum)
        = ARRAY(SELECT (attname, atttypid, atttypmod, attcollation)::text FROM pg_attribute
            WHERE attrelid = template_table.oid AND attnum > 0 ORDER BY attnum)
LIMIT 1;

-- name: find_temporary_tables
SELECT relname::text AS name FROM pg_class WHERE relname = ANY ($1::text[]::name[]) AND relnamespace = pg_my_temp_schema();

-- name: create_relay_functions
-- The only entry point to the relay. Each row holds the text of an array for each column of the result, or else NULL
-- and an error. PL/pgSQL raises that, since PL/Python would add a class name and a traceback.
-- pg_upgrade copies function bodies to the new server, so the relay's path is read from the running server's control
-- file. Its comment is the one free-text field that every role can read and no role can set.
COMMENT ON EXTENSION dbscan_db IS 'DBSCAN and GDBSCAN for PostGIS, in meters on any CRS';
CREATE OR REPLACE FUNCTION @extschema@._dbscan_relay(name text, arguments jsonb) RETURNS SETOF text[]
LANGUAGE plpython3u STRICT ROWS 1 AS $python$
if "dbscan_db" not in GD:
    import urllib.parse
    extensions = plpy.execute("SELECT name, comment FROM pg_catalog.pg_available_extensions()")
    paths = [row["comment"].rpartition(" ")[2] for row in extensions if row["name"] == "dbscan_db"]
    if not paths:
        return [[None, "58P01", "The files of dbscan_db are not installed on this server",
            "Run dbscan-db extension install with this server's pg_config."]]
    relay = dict(__name__="dbscan_db_relay")
    with open(urllib.parse.unquote_to_bytes(paths[0]), "rb") as file:
        exec(compile(file.read(), "relay.py", "exec"), relay)
    GD["dbscan_db"] = relay["call"]
return GD["dbscan_db"](plpy, name, arguments)
$python$;
COMMENT ON FUNCTION @extschema@._dbscan_relay(text, jsonb) IS 'Used by the other functions of dbscan_db.';
CREATE OR REPLACE FUNCTION @extschema@._dbscan_call(name text, arguments jsonb) RETURNS SETOF text[]
LANGUAGE plpgsql STRICT ROWS 1 {settings} AS $body$
DECLARE
    r pg_catalog.text[];
BEGIN
    FOR r IN SELECT @extschema@._dbscan_relay(name, arguments) LOOP
        IF r[1] IS NOT NULL THEN
            RETURN NEXT r;
        ELSIF r[4] IS NULL THEN
            RAISE USING ERRCODE = r[2], MESSAGE = r[3];
        ELSE
            RAISE USING ERRCODE = r[2], MESSAGE = r[3], HINT = r[4];
        END IF;
    END LOOP;
END
$body$;
COMMENT ON FUNCTION @extschema@._dbscan_call(text, jsonb) IS 'Used by the other functions of dbscan_db.';

-- name: fixed_settings
-- Arguments, statements and results cross to and from the child as text. These settings decide how text is
-- written and parsed, so each function fixes them for the duration of its call.
SET extra_float_digits = 3 SET DateStyle = ISO SET IntervalStyle = postgres SET bytea_output = hex SET xmloption = content
SET array_nulls = on SET standard_conforming_strings = on SET transform_null_equals = off SET quote_all_identifiers = off;

-- name: select_call_result
-- Everything in a function's body names its schema, since the body is read under the caller's search path.
SELECT {values} FROM @extschema@._dbscan_call({name}::pg_catalog.text, {arguments}) r;

-- name: arguments_json
(SELECT pg_catalog.to_jsonb(a) FROM (SELECT {arguments}) a);

-- name: create_function
CREATE OR REPLACE FUNCTION @extschema@.{name}({parameters})
RETURNS {result} LANGUAGE {language} {settings} AS $body$
{body}
$body$;
COMMENT ON FUNCTION @extschema@.{name}({types}) IS {comment};

-- name: key_type_body
-- Only dynamic SQL can cast to the type of an argument.
BEGIN
    RETURN QUERY EXECUTE pg_catalog.format({select}, pg_catalog.format_type(pg_catalog.pg_typeof(key_type)::pg_catalog.oid, '-1'))
    USING {arguments};
END;

-- name: drop_changed_functions
-- An update first drops the functions whose signatures have changed. One that a view depends on is renamed instead,
-- and keeps working. It leaves the extension, so that pg_dump includes it with the view.
DO $drop$
DECLARE
    old record;
    dependents text;
BEGIN
    FOR old IN
        SELECT p.oid::pg_catalog.regprocedure AS signature, p.proname, p.proacl FROM pg_catalog.pg_proc p
        JOIN pg_catalog.pg_depend d ON (d.classid, d.objid, d.deptype) = (p.tableoid, p.oid, 'e')
        JOIN pg_catalog.pg_extension e ON (e.oid, e.extname) = (d.refobjid, 'dbscan_db')
        WHERE p.proname !~ '^_' AND p.proname || ' ' || pg_catalog.array_to_string(p.proargnames, ' ')
            || ' ' || pg_catalog.oidvectortypes(p.proargtypes) <> ALL ({kept}::text[])
    LOOP
        IF old.proacl IS NOT NULL THEN
            RAISE WARNING 'The function % has new arguments, and default privileges', old.proname
            USING HINT = 'Repeat your GRANT and REVOKE statements for it.';
        END IF;
        BEGIN
            EXECUTE pg_catalog.format('DROP FUNCTION %s', old.signature);
        EXCEPTION WHEN dependent_objects_still_exist THEN
            SELECT pg_catalog.string_agg(DISTINCT pg_catalog.pg_describe_object(classid, objid, 0), ', ') INTO dependents
            FROM pg_catalog.pg_depend
            WHERE refclassid = 'pg_catalog.pg_proc'::pg_catalog.regclass AND refobjid = old.signature::pg_catalog.oid;
            EXECUTE pg_catalog.format('ALTER EXTENSION dbscan_db DROP FUNCTION %s', old.signature);
            EXECUTE pg_catalog.format('ALTER FUNCTION %s DEPENDS ON EXTENSION dbscan_db', old.signature);
            EXECUTE pg_catalog.format('ALTER FUNCTION %s %s', old.signature, {settings}::text);
            EXECUTE pg_catalog.format('ALTER FUNCTION %s RENAME TO %I', old.signature, old.proname || {suffix}::text);
            RAISE WARNING 'The earlier % is kept as %, for: %', old.proname, old.proname || {suffix}::text, dependents
            USING HINT = 'To use the current function, create these objects again. Do so if they pass eps by position.';
        END;
    END LOOP;
END
$drop$;

-- name: select_caller
-- Runs under the caller's search path.
SELECT pg_catalog.current_schemas(false) AS schemas, pg_catalog.current_setting('search_path') AS search_path,
    current_user AS role, pg_catalog.current_database() AS database, pg_catalog.getdatabaseencoding() AS encoding;

-- name: select_call_setup
-- Runs with only pg_catalog on the path; $1 is the caller's. Any role can SET a custom setting, but only
-- a superuser can store one with ALTER ROLE or ALTER DATABASE, so the limits are read from the catalog.
SELECT (SELECT extversion FROM pg_extension WHERE extname = 'dbscan_db') AS version,
    ARRAY(SELECT unnest(setconfig) FROM pg_db_role_setting
        WHERE setrole IN (0, to_regrole(quote_ident(session_user)))
            AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
        ORDER BY setrole, setdatabase) AS settings,
    ARRAY(SELECT proname FROM pg_proc p
        WHERE oid >= 16384 AND pronamespace = ANY ({search_path_oids}) AND {not_in_extension}
            AND quote_ident(proname) = proname
            AND EXISTS (SELECT FROM pg_proc builtin WHERE builtin.proname = p.proname AND builtin.pronamespace = 11)) AS functions,
    ARRAY(SELECT typname FROM pg_type p
        WHERE oid >= 16384 AND typnamespace = pg_my_temp_schema() AND quote_ident(typname) = typname
            AND to_regtype('pg_catalog.' || quote_ident(typname)) IS NOT NULL) AS types,
    ARRAY(SELECT oprname FROM pg_operator p
        WHERE oid >= 16384 AND oprleft < 16384 AND oprright < 16384 AND oprnamespace = ANY ({search_path_oids}) AND {not_in_extension}
            AND NOT EXISTS (SELECT FROM pg_operator builtin
                WHERE (builtin.oprname, builtin.oprleft, builtin.oprright, builtin.oprnamespace) = (p.oprname, p.oprleft, p.oprright, 11)
            )) AS operators;

-- name: search_path_oids
ARRAY(SELECT to_regnamespace(quote_ident(name))::oid FROM unnest($1::text[]) name);

-- name: not_in_extension
NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (p.tableoid, p.oid, 'e') OFFSET 0);

-- name: select_column_types
SELECT base AS oid, format_type(base, -1) AS name
FROM pg_attribute JOIN pg_type t ON t.oid = atttypid, coalesce(nullif(typbasetype, 0), t.oid) base
WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped
ORDER BY attnum;

-- name: select_collations
-- The outer join gives one row of NULLs that have the columns' collations, without running the query.
SELECT ARRAY[{collations}]::text[] AS collations
FROM (SELECT) one LEFT JOIN (SELECT * FROM ({select}) query ({names}) LIMIT 0) query ON true;

-- name: create_probe_table
CREATE TEMPORARY TABLE pg_temp.dbscan_db_probe ();

-- name: select_matching_pairs
-- The indices of the pairs of rows $1 and $2 that satisfy a condition. The other parameters are the rows' columns.
-- In WHERE, the planner could join a and b on the condition first, which takes quadratic time.
WITH input_rows AS MATERIALIZED (SELECT row_number() OVER () AS __position, * FROM (SELECT {columns}) typed)
SELECT string_agg(int8send(__pair - 1), '' ORDER BY __pair) FILTER (WHERE {condition}) AS pair_indices
FROM unnest($1::int8[], $2::int8[]) WITH ORDINALITY AS pairs (__a, __b, __pair)
JOIN input_rows a ON a.__position = __a JOIN input_rows b ON b.__position = __b;

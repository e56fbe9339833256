-- name: select_schema_info
-- The schema's owner, and this role's privileges. $1 names the tables that listing jobs reads.
SELECT pg_get_userbyid(nspowner)::text AS owner, current_user::text AS role,
    pg_has_role(nspowner, 'USAGE') AS manages,
    pg_has_role(nspowner, current_user, 'USAGE') AS no_stronger,
    installed, has_schema_privilege(n.oid, 'USAGE') AND readable AS reads
FROM pg_namespace n, LATERAL (
    SELECT bool_or(relname = 'alembic_version') AS installed, bool_and(has_table_privilege(oid, 'SELECT')) AS readable
    FROM pg_class WHERE relnamespace = n.oid AND relname = ANY ($1::name[])) tables
WHERE nspname = 'dbscan_db';

-- name: lock_schema
SELECT pg_advisory_xact_lock(hashtextextended('dbscan_db schema', 0));

-- name: create_schema
-- USAGE alone gives access to no object, and lets request_run be granted by itself.
CREATE SCHEMA IF NOT EXISTS dbscan_db;
GRANT USAGE ON SCHEMA dbscan_db TO PUBLIC;

-- name: count_columns
SELECT count(*) AS columns FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid
WHERE c.relnamespace = 'dbscan_db'::regnamespace AND c.relkind = 'r' AND NOT a.attisdropped;

-- name: select_publication
-- A publication that includes a table of the dbscan_db schema.
SELECT min(pubname::text) AS publication FROM pg_publication_tables WHERE schemaname = 'dbscan_db';

-- name: select_schema_dependent
SELECT true AS in_use FROM pg_depend
WHERE refclassid = 'pg_namespace'::regclass AND refobjid = 'dbscan_db'::regnamespace AND deptype = 'n' LIMIT 1;

-- name: select_jobs
-- A run whose outcome is 'running', but whose backend holds no lock, has died.
SELECT j.id, j.name, j.source, j.output, j.options, j.geom, j.settings, j.every, j.cron, j.timezone,
    j.incremental, j.paused, j.next_run_at,
    (SELECT min(requested_at) FROM dbscan_db.requests WHERE job_id = j.id) AS requested_at,
    r.started_at AS last_started_at,
    r.cause AS last_cause,
    CASE WHEN r.died THEN 'interrupted' ELSE r.outcome END AS last_outcome,
    CASE WHEN r.died THEN 'The process or its connection ended during the run.' ELSE r.error END AS last_error
FROM dbscan_db.jobs j LEFT JOIN LATERAL (
    SELECT *, outcome = 'running' AND NOT EXISTS (
        SELECT FROM pg_locks l WHERE l.locktype = 'advisory' AND l.pid = runs.pid
            AND l.classid::int8 << 32 | l.objid::int8 = hashtextextended('dbscan_db job ' || j.name, 0)) AS died
    FROM dbscan_db.runs WHERE job = j.name ORDER BY number DESC LIMIT 1) r ON true
ORDER BY j.name;

-- name: select_runs
SELECT * FROM dbscan_db.runs WHERE job = $1 ORDER BY number DESC LIMIT $2::int8;

-- name: upsert_job
-- $1 is a row of the table as JSON.
INSERT INTO dbscan_db.jobs AS j (name, source, output, options, geom, settings, every, cron, timezone, incremental, next_run_at)
SELECT name, source, output, options, geom, settings, every, cron, timezone, incremental, next_run_at
FROM jsonb_populate_record(NULL::dbscan_db.jobs, $1::text::jsonb)
ON CONFLICT (name) DO UPDATE SET (source, output, options, geom, settings, every, cron, timezone, incremental, next_run_at) = (
    excluded.source, excluded.output, excluded.options, excluded.geom, excluded.settings, excluded.every, excluded.cron,
    excluded.timezone, excluded.incremental, CASE WHEN NOT j.paused THEN excluded.next_run_at END);

-- name: select_settings
-- The values of the settings $1. The search path is resolved, since "$user" depends on the role.
SELECT name, CASE name WHEN 'search_path' THEN ARRAY(
        SELECT schema::text FROM unnest(current_schemas(false)) schema WHERE schema !~ '^pg_temp_')
    ELSE ARRAY[current_setting(name)] END AS value
FROM unnest($1::text[]) name;

-- name: set_settings
UPDATE dbscan_db.jobs SET settings = $2::text::jsonb WHERE id = $1::int;

-- name: set_paused
WITH deleted_requests AS (DELETE FROM dbscan_db.requests WHERE job_id = $1::int)
UPDATE dbscan_db.jobs SET paused = $2, next_run_at = $3::timestamptz WHERE id = $1;

-- name: delete_job
WITH deleted_requests AS (DELETE FROM dbscan_db.requests WHERE job_id = $1::int)
DELETE FROM dbscan_db.jobs WHERE id = $1;

-- name: select_commented_outputs
-- The comments on this role's tables and columns that may contain the job's metadata.
SELECT n.nspname::text AS schema, c.relname::text AS table, a.attname::text AS column, d.description AS comment
FROM pg_description d
JOIN pg_class c ON c.oid = d.objoid AND d.classoid = 'pg_class'::regclass
JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = d.objsubid
WHERE d.objoid >= 16384 AND c.relkind IN ('r', 'p') AND strpos(d.description, $1) > 0 AND pg_has_role(c.relowner, 'USAGE');

-- name: close_abandoned_run
UPDATE dbscan_db.runs SET outcome = 'interrupted',
    error = concat_ws(' ', 'The process or its connection ended during the run.', $2::text)
WHERE job = $1 AND outcome = 'running' AND number = (SELECT max(number) FROM dbscan_db.runs WHERE job = $1);

-- name: start_run
-- Begins a run of the job $1 for the cause $2, moves its schedule to $3, and keeps its newest $4 runs.
-- A request that commits later than this stays, and gets a run of its own.
WITH job AS (
    UPDATE dbscan_db.jobs SET next_run_at = CASE WHEN NOT paused THEN $3::timestamptz END WHERE name = $1 RETURNING *
), served_requests AS (
    DELETE FROM dbscan_db.requests WHERE job_id = (SELECT id FROM job)
), latest AS (
    SELECT coalesce(max(number), 0) + 1 AS number FROM dbscan_db.runs WHERE job = $1
), pruned AS (
    DELETE FROM dbscan_db.runs WHERE job = $1 AND number <= (SELECT number - $4::int8 FROM latest))
INSERT INTO dbscan_db.runs (job, number, cause, options, pid, started_at, outcome)
SELECT name, number, $2, options, pg_backend_pid(), clock_timestamp(), 'running' FROM job, latest
RETURNING number;

-- name: update_run
-- Sets the columns of a run to their values in the JSON object $3. An outcome ends the run.
UPDATE dbscan_db.runs SET finished_at = CASE WHEN $3::text::jsonb ? 'outcome' THEN clock_timestamp() END,
    ({columns}) = (SELECT {columns} FROM jsonb_populate_record(NULL::dbscan_db.runs, $3::text::jsonb))
WHERE job = $1 AND number = $2::int8;

-- name: select_run_triggers
-- Users' triggers on the history, each with the clause that enables it as it is now.
SELECT tgname::text AS name, CASE tgenabled WHEN 'A' THEN 'ENABLE ALWAYS' ELSE 'ENABLE' END AS enabling
FROM pg_trigger WHERE tgrelid = 'dbscan_db.runs'::regclass AND NOT tgisinternal AND tgenabled IN ('O', 'A');

-- name: save_outputs
-- Stores the JSON array $2 with the identity of each column or table that it names, and the geometry column $3.
UPDATE dbscan_db.jobs j SET options = options - 'overwrite', geom = $3::text, outputs = (
    SELECT jsonb_agg(entry || jsonb_build_object('table_oid', c.oid, 'column_number', a.attnum, 'jobs_oid', j.tableoid))
    FROM jsonb_array_elements($2::text::jsonb) entry
    JOIN pg_namespace n ON n.nspname = (entry ->> 'schema')::name
    JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = (entry ->> 'table')::name
    LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = (entry ->> 'column')::name)
WHERE id = $1::int;

-- name: select_saved_outputs
-- The saved outputs of the job $1 whose names still exist. Restoring a dump changes every oid, that of
-- dbscan_db.jobs too, and then the name is all that identifies an output.
SELECT o.schema::text, o.table::text, o.column::text, o.metadata, o.comment_metadata,
    d.description AS comment, pg_has_role(c.relowner, 'USAGE') AS owned,
    o.jobs_oid <> j.tableoid OR (o.table_oid = c.oid AND o.column_number IS NOT DISTINCT FROM a.attnum) AS is_same_object
FROM dbscan_db.jobs j
CROSS JOIN jsonb_to_recordset(j.outputs) o(schema name, "table" name, "column" name,
    table_oid oid, column_number int2, jobs_oid oid, metadata text, comment_metadata text)
JOIN pg_namespace n ON n.nspname = o.schema
JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = o.table AND c.relkind IN ('r', 'p')
LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = o.column
LEFT JOIN pg_description d ON d.classoid = 'pg_class'::regclass AND d.objoid = c.oid AND d.objsubid = coalesce(a.attnum, 0)
WHERE j.id = $1::int AND (o.column IS NULL OR a.attnum IS NOT NULL);

-- A database as version 0.2 left it, from pg_dump. The incremental job j has a filter, roles and a summary with a name typed in.
-- Its second run ended cluster 4, and the insertion of row 11, which joins clusters 1 and 2, waits in the log.
-- A plain run with a filter, a predicate and an aggregate wrote the tables labels and totals.
CREATE SCHEMA dbscan_db;
CREATE FUNCTION dbscan_db.follow_request(name text, INOUT request bigint, INOUT run bigint, OUT succeeded boolean, OUT last_activity timestamp with time zone) RETURNS record
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE
    caller text := coalesce(nullif(current_setting('role'), 'none'), session_user);
    seen record;
BEGIN
    IF NOT has_function_privilege(caller, 'dbscan_db.run_and_wait(text, interval, interval)', 'EXECUTE') THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for procedure run_and_wait';
    END IF;
    IF request IS NULL THEN
        IF NOT dbscan_db.request_run(name) THEN
            RAISE object_not_in_prerequisite_state USING MESSAGE = format('the dbscan_db job %L is paused', name),
                HINT = 'Resume it with dbscan-db job resume.';
        END IF;
        request := txid_current();
        SELECT coalesce(max(r.number), 0) + 1 INTO run FROM dbscan_db.runs r WHERE r.job = name;
    END IF;
    -- One statement, so one snapshot. A run deletes the requests that it answers as it starts.
    SELECT EXISTS (SELECT FROM dbscan_db.requests q WHERE q.job_id = j.id AND q.xid = request) AS waiting,
        (SELECT coalesce(max(l.number), 0) FROM dbscan_db.runs l WHERE l.job = j.name) AS latest, r.outcome, r.error
    INTO seen
    FROM dbscan_db.jobs j LEFT JOIN dbscan_db.runs r ON r.job = j.name AND r.number = run
    WHERE j.name = follow_request.name;
    IF seen.waiting THEN
        run := seen.latest + 1;
    ELSIF seen.outcome IS NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('the dbscan_db job %L was paused or removed before it ran', name);
    ELSIF request <> 0 THEN
        -- Of several runs that began between two looks, only the last is sure to have followed the request.
        run := seen.latest;
        request := 0;
    ELSIF seen.outcome IN ('failed', 'interrupted') THEN
        RAISE USING MESSAGE = format('run %s of the dbscan_db job %L did not succeed: %s', run, name, seen.error);
    ELSIF seen.outcome = 'succeeded' THEN
        succeeded := true;
    END IF;
    -- An idle worker takes a request within a second, and a busy one holds the lock of the job that it runs.
    SELECT max(CASE WHEN r.outcome = 'running' AND EXISTS (
            SELECT FROM pg_locks l WHERE l.locktype = 'advisory' AND l.pid = r.pid
                AND l.classid::int8 << 32 | l.objid::int8 = hashtextextended('dbscan_db job ' || j.name, 0))
        THEN clock_timestamp() ELSE r.finished_at END)
    INTO last_activity
    FROM dbscan_db.jobs j, LATERAL (SELECT * FROM dbscan_db.runs WHERE job = j.name ORDER BY number DESC LIMIT 1) r
    WHERE r.cause <> 'manual' OR j.name = follow_request.name;
END $$;
CREATE FUNCTION dbscan_db.only_the_owner() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    IF NOT pg_has_role((SELECT nspowner FROM pg_namespace WHERE nspname = 'dbscan_db'), 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = 'only the owner of the schema dbscan_db may define jobs';
    END IF;
    RETURN NULL;
END $$;
CREATE FUNCTION dbscan_db.request_run(name text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE
    job record;
BEGIN
    SELECT j.id, j.paused INTO job FROM dbscan_db.jobs j WHERE j.name = request_run.name;
    IF NOT FOUND THEN
        RAISE undefined_object USING MESSAGE = format('there is no dbscan_db job %L', name);
    END IF;
    IF NOT job.paused THEN
        INSERT INTO dbscan_db.requests (job_id, xid) VALUES (job.id, txid_current()) ON CONFLICT DO NOTHING;
    END IF;
    RETURN NOT job.paused;
END $$;
CREATE PROCEDURE dbscan_db.run_and_wait(IN name text, IN timeout interval DEFAULT '01:00:00'::interval, IN worker_timeout interval DEFAULT '00:00:15'::interval)
    LANGUAGE plpgsql
    AS $$
DECLARE
    began timestamptz := clock_timestamp();
    active timestamptz := began;
    request int8;
    run int8;
    succeeded boolean;
    last_activity timestamptz;
BEGIN
    LOOP
        SELECT * INTO request, run, succeeded, last_activity FROM dbscan_db.follow_request(name, request, run);
        COMMIT;  -- shows the request to workers, and holds back no vacuum while waiting
        EXIT WHEN succeeded;
        active := greatest(active, last_activity);
        IF clock_timestamp() > active + worker_timeout THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = format('no worker is running the dbscan_db job %L', name),
                HINT = 'Start one with dbscan-db worker, or raise worker_timeout if cron starts it. The job will run then.';
        ELSIF clock_timestamp() > began + timeout THEN
            RAISE query_canceled USING
                MESSAGE = format('the dbscan_db job %L did not finish within %s', name, timeout),
                HINT = 'Only the waiting has stopped; see dbscan_db.runs for the outcome, or raise timeout.';
        END IF;
        PERFORM pg_sleep(0.1);
    END LOOP;
END $$;
COMMENT ON PROCEDURE dbscan_db.run_and_wait(IN name text, IN timeout interval, IN worker_timeout interval) IS 'Asks a worker to run a job, waits, and raises its error. It commits, so call it outside a transaction block.';
CREATE FUNCTION dbscan_db.track_1() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_nestloop TO 'off'
    SET jit TO 'off'
    AS $$#variable_conflict use_column
DECLARE
    __logged int8;
    __fits bool;
BEGIN
    IF pg_sequence_last_value('"dbscan_db"."lost_1"') IS NOT NULL THEN
        RETURN NULL;
    ELSIF TG_NARGS > 0 THEN
        __fits := current_setting('dbscan_db.writing_1', true) = 'on';
    ELSIF TG_WHEN = 'BEFORE' THEN
        PERFORM set_config('dbscan_db.updating_1', pg_catalog.encode(pg_catalog.timestamptz_send(pg_catalog.statement_timestamp()), 'hex'), true);
        RETURN NULL;
    ELSIF TG_OP = 'INSERT' THEN
        IF TG_LEVEL = 'ROW' THEN
            INSERT INTO "dbscan_db"."log_1" (__old, "id") SELECT false, "id" FROM (SELECT NEW.*) r;
        ELSE
            INSERT INTO "dbscan_db"."log_1" (__old, "id") SELECT false, "id" FROM __after LIMIT 100000;
        END IF;
        GET DIAGNOSTICS __logged = ROW_COUNT;
        __fits := (__logged < 100000 AND (__logged + 0 / 1000 <= date_part('microseconds', clock_timestamp())::int % 31
    OR pg_table_size('"dbscan_db"."log_1"') + 0 <= 67108864));
    ELSIF TG_LEVEL = 'ROW' THEN
        WITH __rows (__old, "id", "geom", "tenant") AS MATERIALIZED (SELECT true, "id", "geom", "tenant" FROM (SELECT OLD.*) r LIMIT 100000),
    __room AS (SELECT (__count < 100000 AND (__count + __bytes / 1000 <= date_part('microseconds', clock_timestamp())::int % 31
    OR pg_table_size('"dbscan_db"."log_1"') + __bytes <= 67108864)) FROM (SELECT count(*) AS __count, coalesce(sum(coalesce(pg_column_size("id"), 0)::int8 + coalesce(pg_column_size("geom"), 0)::int8 + coalesce(pg_column_size("tenant"), 0)::int8), 0) AS __bytes FROM __rows) r),
    __added AS (INSERT INTO "dbscan_db"."log_1" (__old, "id", "geom", "tenant") SELECT * FROM __rows WHERE (TABLE __room))
SELECT * INTO __fits FROM __room;
    ELSIF TG_OP = 'DELETE' THEN
        WITH __rows (__old, "id", "geom", "tenant") AS MATERIALIZED (SELECT true, "id", "geom", "tenant" FROM __before LIMIT 100000),
    __room AS (SELECT (__count < 100000 AND (__count + __bytes / 1000 <= date_part('microseconds', clock_timestamp())::int % 31
    OR pg_table_size('"dbscan_db"."log_1"') + __bytes <= 67108864)) FROM (SELECT count(*) AS __count, coalesce(sum(coalesce(pg_column_size("id"), 0)::int8 + coalesce(pg_column_size("geom"), 0)::int8 + coalesce(pg_column_size("tenant"), 0)::int8), 0) AS __bytes FROM __rows) r),
    __added AS (INSERT INTO "dbscan_db"."log_1" (__old, "id", "geom", "tenant") SELECT * FROM __rows WHERE (TABLE __room))
SELECT * INTO __fits FROM __room;
    ELSIF false THEN
        __fits := false;
    ELSIF current_setting('dbscan_db.writing_1', true) = 'on' THEN
        WITH __rows (__old, "id", "geom", "tenant") AS MATERIALIZED (SELECT o.__image IS NOT NULL, coalesce(o."id", n."id"), o."geom", o."tenant"
FROM (SELECT record_send(ROW(pg_column_toast_chunk_id("id"), CASE WHEN pg_column_toast_chunk_id("id") IS NULL THEN "id" END, pg_column_toast_chunk_id("geom"), CASE WHEN pg_column_toast_chunk_id("geom") IS NULL THEN "geom" END, pg_column_toast_chunk_id("tenant"), CASE WHEN pg_column_toast_chunk_id("tenant") IS NULL THEN "tenant" END)) AS __image, "id", "geom", "tenant" FROM __before) o
FULL JOIN (SELECT record_send(ROW(pg_column_toast_chunk_id("id"), CASE WHEN pg_column_toast_chunk_id("id") IS NULL THEN "id" END, pg_column_toast_chunk_id("geom"), CASE WHEN pg_column_toast_chunk_id("geom") IS NULL THEN "geom" END, pg_column_toast_chunk_id("tenant"), CASE WHEN pg_column_toast_chunk_id("tenant") IS NULL THEN "tenant" END)) AS __image, "id" FROM __after) n ON o.__image = n.__image
WHERE o.__image IS NULL OR n.__image IS NULL LIMIT 100000),
    __room AS (SELECT (__count < 100000 AND (__count + __bytes / 1000 <= date_part('microseconds', clock_timestamp())::int % 31
    OR pg_table_size('"dbscan_db"."log_1"') + __bytes <= 67108864)) FROM (SELECT count(*) AS __count, coalesce(sum(coalesce(pg_column_size("id"), 0)::int8 + coalesce(pg_column_size("geom"), 0)::int8 + coalesce(pg_column_size("tenant"), 0)::int8), 0) AS __bytes FROM __rows) r),
    __added AS (INSERT INTO "dbscan_db"."log_1" (__old, "id", "geom", "tenant") SELECT * FROM __rows WHERE (TABLE __room))
SELECT * INTO __fits FROM __room;
    ELSE
        WITH __rows (__old, "id", "geom", "tenant") AS MATERIALIZED (SELECT o.__image IS NOT NULL, coalesce(o."id", n."id"), o."geom", o."tenant"
FROM (SELECT record_send(ROW(pg_column_toast_chunk_id("id"), CASE WHEN pg_column_toast_chunk_id("id") IS NULL THEN "id" END, pg_column_toast_chunk_id("geom"), CASE WHEN pg_column_toast_chunk_id("geom") IS NULL THEN "geom" END, pg_column_toast_chunk_id("tenant"), CASE WHEN pg_column_toast_chunk_id("tenant") IS NULL THEN "tenant" END, pg_column_toast_chunk_id("cluster_id"), CASE WHEN pg_column_toast_chunk_id("cluster_id") IS NULL THEN "cluster_id" END, pg_column_toast_chunk_id("role"), CASE WHEN pg_column_toast_chunk_id("role") IS NULL THEN "role" END)) AS __image, "id", "geom", "tenant" FROM __before) o
FULL JOIN (SELECT record_send(ROW(pg_column_toast_chunk_id("id"), CASE WHEN pg_column_toast_chunk_id("id") IS NULL THEN "id" END, pg_column_toast_chunk_id("geom"), CASE WHEN pg_column_toast_chunk_id("geom") IS NULL THEN "geom" END, pg_column_toast_chunk_id("tenant"), CASE WHEN pg_column_toast_chunk_id("tenant") IS NULL THEN "tenant" END, pg_column_toast_chunk_id("cluster_id"), CASE WHEN pg_column_toast_chunk_id("cluster_id") IS NULL THEN "cluster_id" END, pg_column_toast_chunk_id("role"), CASE WHEN pg_column_toast_chunk_id("role") IS NULL THEN "role" END)) AS __image, "id" FROM __after) n ON o.__image = n.__image
WHERE o.__image IS NULL OR n.__image IS NULL LIMIT 100000),
    __room AS (SELECT (__count < 100000 AND (__count + __bytes / 1000 <= date_part('microseconds', clock_timestamp())::int % 31
    OR pg_table_size('"dbscan_db"."log_1"') + __bytes <= 67108864)) FROM (SELECT count(*) AS __count, coalesce(sum(coalesce(pg_column_size("id"), 0)::int8 + coalesce(pg_column_size("geom"), 0)::int8 + coalesce(pg_column_size("tenant"), 0)::int8), 0) AS __bytes FROM __rows) r),
    __added AS (INSERT INTO "dbscan_db"."log_1" (__old, "id", "geom", "tenant") SELECT * FROM __rows WHERE (TABLE __room))
SELECT * INTO __fits FROM __room;
    END IF;
    IF __fits IS NOT TRUE THEN
        PERFORM setval('"dbscan_db"."lost_1"', 1);
    END IF;
    RETURN NULL;
EXCEPTION WHEN OTHERS THEN
    PERFORM setval(to_regclass('"dbscan_db"."lost_1"'), 1);
    RETURN NULL;
END$$;
CREATE TABLE dbscan_db.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE dbscan_db.baselines (
    job_id integer NOT NULL,
    made_at timestamp with time zone NOT NULL,
    facts jsonb NOT NULL,
    roles bigint[] NOT NULL,
    clusters bigint NOT NULL,
    distance text NOT NULL
);
CREATE TABLE dbscan_db.jobs (
    id integer NOT NULL,
    name text NOT NULL,
    source text NOT NULL,
    output text NOT NULL,
    options jsonb NOT NULL,
    every text,
    cron text,
    timezone text,
    incremental boolean NOT NULL,
    paused boolean DEFAULT false NOT NULL,
    next_run_at timestamp with time zone,
    settings jsonb
);
ALTER TABLE dbscan_db.jobs ALTER COLUMN id ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME dbscan_db.jobs_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE dbscan_db.log_1 (
    __old boolean,
    id integer,
    geom public.geometry,
    tenant integer
);
ALTER TABLE ONLY dbscan_db.log_1 REPLICA IDENTITY FULL;
CREATE SEQUENCE dbscan_db.lost_1
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
CREATE TABLE dbscan_db.requests (
    job_id integer NOT NULL,
    xid bigint NOT NULL,
    requested_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE dbscan_db.runs (
    job text NOT NULL,
    number bigint NOT NULL,
    cause text NOT NULL,
    options jsonb NOT NULL,
    pid integer NOT NULL,
    started_at timestamp with time zone NOT NULL,
    finished_at timestamp with time zone,
    outcome text NOT NULL,
    error text,
    strategy text,
    why_full text,
    rows bigint,
    clusters bigint,
    core bigint,
    border bigint,
    noise bigint,
    skipped bigint,
    written bigint,
    seconds double precision,
    timings jsonb,
    born bigint[],
    merged jsonb,
    split jsonb,
    gone bigint[]
);
CREATE TABLE dbscan_db.sizes_1 (
    __label bigint NOT NULL,
    __size bigint
);
CREATE TABLE dbscan_db.state_1 (
    __k0 integer NOT NULL,
    __label bigint,
    __role text
);
CREATE TABLE public.labels (
    id integer NOT NULL,
    cluster_id bigint,
    role text
);
COMMENT ON TABLE public.labels IS 'dbscan_db: {"format": 1, "table": "public.labels", "column": null, "holds": "labels", "source": "public.t", "options": {"where": "sha256:eb8ad8625e4bcc91068523d5aab447cec3a0278dca53c4b78dc279c50a23b5d3", "eps": "1m", "predicate": "sha256:e3809fd9d81cf72b7b6234b817f32fa37bfeca9bcffe208e513f7a06769a775a", "min_points": 2, "summary": "totals", "aggregate": ["top=sha256:3d1d949046be1a0348d944f9c63b1514f517253fa1de3237310aa48153b22dbe"], "key": ["id"], "geom": "geom"}, "highest_id": 3, "job": null, "complete": true, "columns": ["id", "cluster_id", "role"]}';
CREATE TABLE public.sums (
    cluster_id bigint NOT NULL,
    size bigint,
    core_count bigint,
    center public.geometry(Point,32632),
    outline public.geometry(MultiPolygon,32632),
    area double precision,
    west double precision,
    south double precision,
    east double precision,
    north double precision,
    width double precision,
    center_key integer,
    name text
);
COMMENT ON TABLE public.sums IS 'dbscan_db: {"format": 1, "table": "public.sums", "column": null, "holds": "summary", "source": "public.t", "options": {"where": "sha256:eb8ad8625e4bcc91068523d5aab447cec3a0278dca53c4b78dc279c50a23b5d3", "eps": "1m", "min_points": 2, "role_column": "role", "summary": "public.sums", "key": ["id"], "geom": "geom"}, "highest_id": 0, "job": "j", "complete": true, "labels": "public.t.cluster_id", "columns": ["cluster_id", "size", "core_count", "center", "outline", "area", "west", "south", "east", "north", "width", "center_key"]}';
CREATE TABLE public.t (
    id integer NOT NULL,
    geom public.geometry(Point,32632),
    tenant integer,
    cluster_id bigint,
    role text
);
COMMENT ON COLUMN public.t.cluster_id IS 'dbscan_db: {"format": 1, "table": "public.t", "column": "cluster_id", "holds": "labels", "source": "public.t", "options": {"where": "sha256:eb8ad8625e4bcc91068523d5aab447cec3a0278dca53c4b78dc279c50a23b5d3", "eps": "1m", "min_points": 2, "role_column": "role", "summary": "public.sums", "key": ["id"], "geom": "geom"}, "highest_id": 4, "job": "j", "complete": true}';
COMMENT ON COLUMN public.t.role IS 'dbscan_db: {"format": 1, "table": "public.t", "column": "role", "holds": "roles", "source": "public.t", "options": {"where": "sha256:eb8ad8625e4bcc91068523d5aab447cec3a0278dca53c4b78dc279c50a23b5d3", "eps": "1m", "min_points": 2, "role_column": "role", "summary": "public.sums", "key": ["id"], "geom": "geom"}, "highest_id": 4, "job": "j", "complete": true, "labels": "public.t.cluster_id"}';
CREATE TABLE public.totals (
    cluster_id bigint NOT NULL,
    size bigint,
    core_count bigint,
    center public.geometry(Point,32632),
    outline public.geometry(MultiPolygon,32632),
    area double precision,
    west double precision,
    south double precision,
    east double precision,
    north double precision,
    width double precision,
    center_key integer,
    top integer
);
COMMENT ON TABLE public.totals IS 'dbscan_db: {"format": 1, "table": "public.totals", "column": null, "holds": "summary", "source": "public.t", "options": {"where": "sha256:eb8ad8625e4bcc91068523d5aab447cec3a0278dca53c4b78dc279c50a23b5d3", "eps": "1m", "predicate": "sha256:e3809fd9d81cf72b7b6234b817f32fa37bfeca9bcffe208e513f7a06769a775a", "min_points": 2, "summary": "totals", "aggregate": ["top=sha256:3d1d949046be1a0348d944f9c63b1514f517253fa1de3237310aa48153b22dbe"], "key": ["id"], "geom": "geom"}, "highest_id": 0, "job": null, "complete": true, "labels": "public.labels", "columns": ["cluster_id", "size", "core_count", "center", "outline", "area", "west", "south", "east", "north", "width", "center_key", "top"]}';
INSERT INTO dbscan_db.alembic_version VALUES
	('0002');
INSERT INTO dbscan_db.baselines VALUES
	(1, '2027-01-10 02:32:04.25777+00', '{"files": "3bdd0f9280bd5413", "space": "35312f68ded0ff5e", "output": "4f53cda18c2baa0c", "columns": "1e1f1a7daecf7fcc", "options": "2898cb31eb4b47e9", "software": "cec5c7de4b30c22f", "triggers": "7d03e027ea98df1b", "published": "fcbcf165908dd18a", "conditions": "f5b6af5d91651c30", "partitions": "4589e785a9811e7b"}', '{8,0,0,0}', 3, 'within 1 m in the plane of WGS 84 / UTM zone 32N (SRID 32632)');
INSERT INTO dbscan_db.jobs VALUES
	(1, 'j', 'public.t', 'public.t.cluster_id', '{"eps": "1m", "where": "tenant = 17", "summary": "public.sums", "min_points": 2, "role_column": "role"}', NULL, '30 2 * * *', NULL, true, false, '2027-01-11 02:30:00+00', '{"lc_time": ["C"], "TimeZone": ["Etc/UTC"], "DateStyle": ["ISO, MDY"], "xmloption": ["content"], "lc_numeric": ["C"], "array_nulls": ["on"], "lc_monetary": ["C"], "search_path": ["public"], "bytea_output": ["hex"], "IntervalStyle": ["postgres"], "transform_null_equals": ["off"], "timezone_abbreviations": ["Default"], "default_text_search_config": ["pg_catalog.english"], "standard_conforming_strings": ["on"]}');
INSERT INTO dbscan_db.log_1 VALUES
	(false, 11, NULL, NULL);
INSERT INTO dbscan_db.runs VALUES
	('j', 1, 'manual', '{"eps": "1m", "where": "tenant = 17", "summary": "public.sums", "min_points": 2, "role_column": "role"}', 21817, '2027-01-10 02:32:00.014371+00', '2027-01-10 02:32:04.69041+00', 'succeeded', NULL, 'block', 'there is no earlier run to build on', 10, 4, 10, 0, 0, 0, 10, 4.586195552999925, '{"find": 3.2198471089998293, "state": 0.24323888499998247, "write": 0.3822026299999379, "resolve": 0.2768319470001188, "summary": 0.4640749820000565}', '{1,2,3,4}', '{}', '{}', '{}'),
	('j', 2, 'manual', '{"eps": "1m", "where": "tenant = 17", "summary": "public.sums", "min_points": 2, "role_column": "role"}', 21928, '2027-01-10 02:32:04.949521+00', '2027-01-10 02:32:06.331221+00', 'succeeded', NULL, 'incremental', NULL, 8, 3, 8, 0, 0, 0, 0, 1.3550958029998128, '{"find": 0.5456539740000608, "write": 0.19499842699997316, "resolve": 0.4705358859998796, "summary": 0.14390751599989926}', '{}', '{}', '{}', '{4}');
INSERT INTO dbscan_db.sizes_1 VALUES
	(1, 3),
	(3, 2),
	(2, 3),
	(4, 0);
INSERT INTO dbscan_db.state_1 VALUES
	(1, 1, 'core'),
	(2, 1, 'core'),
	(3, 1, 'core'),
	(4, 2, 'core'),
	(5, 2, 'core'),
	(6, 2, 'core'),
	(7, 3, 'core'),
	(8, 3, 'core');
INSERT INTO public.labels VALUES
	(1, 1, 'core'),
	(2, 1, 'core'),
	(3, 1, 'core'),
	(4, 2, 'core'),
	(5, 2, 'core'),
	(6, 2, 'core'),
	(7, 3, 'core'),
	(8, 3, 'core');
INSERT INTO public.sums VALUES
	(1, 3, 3, '0101000020787F0000000000000000F03F0000000000000000', '0106000020787F0000010000000103000000010000000700000000000000000000407B14AE47E17A943F295C8FC2F52800407B14AE47E17A943F295C8FC2F52800407B14AE47E17A94BF00000000000000007B14AE47E17A94BF7B14AE47E17A94BF7B14AE47E17A94BF7B14AE47E17A94BF7B14AE47E17A943F00000000000000407B14AE47E17A943F', 0.0816, -0.02, -0.02, 2.02, 0.02, 2, 2, NULL),
	(2, 3, 3, '0101000020787F000000000000000014400000000000000000', '0106000020787F0000010000000103000000010000000700000000000000000018407B14AE47E17A943F14AE47E17A1418407B14AE47E17A943F14AE47E17A1418407B14AE47E17A94BF00000000000010407B14AE47E17A94BFD7A3703D0AD70F407B14AE47E17A94BFD7A3703D0AD70F407B14AE47E17A943F00000000000018407B14AE47E17A943F', 0.08159999999999998, 3.98, -0.02, 6.02, 0.02, 2, 5, NULL),
	(3, 2, 2, '0101000020787F000000000000004049400000000000000000', '0106000020787F0000010000000103000000010000000700000000000000008049407B14AE47E17A943FC3F5285C8F8249407B14AE47E17A943FC3F5285C8F8249407B14AE47E17A94BF00000000000049407B14AE47E17A94BF3D0AD7A370FD48407B14AE47E17A94BF3D0AD7A370FD48407B14AE47E17A943F00000000008049407B14AE47E17A943F', 0.04160000000000025, 49.98, -0.02, 51.02, 0.02, 1, 7, 'far');
INSERT INTO public.t VALUES
	(1, '0101000020787F000000000000000000000000000000000000', 17, 1, 'core'),
	(2, '0101000020787F0000000000000000F03F0000000000000000', 17, 1, 'core'),
	(3, '0101000020787F000000000000000000400000000000000000', 17, 1, 'core'),
	(4, '0101000020787F000000000000000010400000000000000000', 17, 2, 'core'),
	(5, '0101000020787F000000000000000014400000000000000000', 17, 2, 'core'),
	(6, '0101000020787F000000000000000018400000000000000000', 17, 2, 'core'),
	(7, '0101000020787F000000000000000049400000000000000000', 17, 3, 'core'),
	(8, '0101000020787F000000000000008049400000000000000000', 17, 3, 'core'),
	(11, '0101000020787F000000000000000008400000000000000000', 17, NULL, NULL);
INSERT INTO public.totals VALUES
	(1, 3, 3, '0101000020787F0000000000000000F03F0000000000000000', '0106000020787F0000010000000103000000010000000700000000000000000000407B14AE47E17A943F295C8FC2F52800407B14AE47E17A943F295C8FC2F52800407B14AE47E17A94BF00000000000000007B14AE47E17A94BF7B14AE47E17A94BF7B14AE47E17A94BF7B14AE47E17A94BF7B14AE47E17A943F00000000000000407B14AE47E17A943F', 0.0816, -0.02, -0.02, 2.02, 0.02, 2, 2, 3),
	(2, 3, 3, '0101000020787F000000000000000014400000000000000000', '0106000020787F0000010000000103000000010000000700000000000000000018407B14AE47E17A943F14AE47E17A1418407B14AE47E17A943F14AE47E17A1418407B14AE47E17A94BF00000000000010407B14AE47E17A94BFD7A3703D0AD70F407B14AE47E17A94BFD7A3703D0AD70F407B14AE47E17A943F00000000000018407B14AE47E17A943F', 0.08159999999999998, 3.98, -0.02, 6.02, 0.02, 2, 5, 6),
	(3, 2, 2, '0101000020787F000000000000004049400000000000000000', '0106000020787F0000010000000103000000010000000700000000000000008049407B14AE47E17A943FC3F5285C8F8249407B14AE47E17A943FC3F5285C8F8249407B14AE47E17A94BF00000000000049407B14AE47E17A94BF3D0AD7A370FD48407B14AE47E17A94BF3D0AD7A370FD48407B14AE47E17A943F00000000008049407B14AE47E17A943F', 0.04160000000000025, 49.98, -0.02, 51.02, 0.02, 1, 7, 8);
SELECT pg_catalog.setval('dbscan_db.jobs_id_seq', 1, true);
SELECT pg_catalog.setval('dbscan_db.lost_1', 1, false);
ALTER TABLE ONLY dbscan_db.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY dbscan_db.baselines
    ADD CONSTRAINT baselines_pkey PRIMARY KEY (job_id);
ALTER TABLE ONLY dbscan_db.jobs
    ADD CONSTRAINT jobs_name_key UNIQUE (name);
ALTER TABLE ONLY dbscan_db.jobs
    ADD CONSTRAINT jobs_output_key UNIQUE (output);
ALTER TABLE ONLY dbscan_db.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY dbscan_db.requests
    ADD CONSTRAINT requests_pkey PRIMARY KEY (job_id, xid);
ALTER TABLE ONLY dbscan_db.runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY (job, number);
ALTER TABLE ONLY dbscan_db.sizes_1
    ADD CONSTRAINT sizes_1_pkey PRIMARY KEY (__label);
ALTER TABLE ONLY dbscan_db.state_1
    ADD CONSTRAINT state_1_pkey PRIMARY KEY (__k0);
ALTER TABLE ONLY public.labels
    ADD CONSTRAINT labels_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.sums
    ADD CONSTRAINT sums_pkey PRIMARY KEY (cluster_id);
ALTER TABLE ONLY public.t
    ADD CONSTRAINT t_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.totals
    ADD CONSTRAINT totals_pkey PRIMARY KEY (cluster_id);
CREATE INDEX state_1___k0_idx ON dbscan_db.state_1 USING btree (__k0) WHERE (__role = 'border'::text);
CREATE INDEX state_1___label_idx ON dbscan_db.state_1 USING btree (__label) WHERE (__label IS NOT NULL);
CREATE INDEX sums_center_idx ON public.sums USING gist (center);
CREATE INDEX sums_outline_idx ON public.sums USING gist (outline);
CREATE INDEX t_geom_idx ON public.t USING gist (geom);
CREATE INDEX totals_center_idx ON public.totals USING gist (center);
CREATE INDEX totals_outline_idx ON public.totals USING gist (outline);
CREATE TRIGGER only_the_owner BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON dbscan_db.jobs FOR EACH STATEMENT EXECUTE FUNCTION dbscan_db.only_the_owner();
CREATE TRIGGER dbscan_db_1_delete AFTER DELETE ON public.t REFERENCING OLD TABLE AS __before FOR EACH STATEMENT EXECUTE FUNCTION dbscan_db.track_1();
ALTER TABLE public.t ENABLE ALWAYS TRIGGER dbscan_db_1_delete;
CREATE TRIGGER dbscan_db_1_insert AFTER INSERT ON public.t REFERENCING NEW TABLE AS __after FOR EACH STATEMENT EXECUTE FUNCTION dbscan_db.track_1();
ALTER TABLE public.t ENABLE ALWAYS TRIGGER dbscan_db_1_insert;
CREATE TRIGGER dbscan_db_1_replica AFTER INSERT OR DELETE OR UPDATE ON public.t FOR EACH ROW WHEN ((current_query() IS NULL)) EXECUTE FUNCTION dbscan_db.track_1('guard');
ALTER TABLE public.t ENABLE REPLICA TRIGGER dbscan_db_1_replica;
CREATE TRIGGER dbscan_db_1_update AFTER UPDATE ON public.t REFERENCING OLD TABLE AS __before NEW TABLE AS __after FOR EACH STATEMENT EXECUTE FUNCTION dbscan_db.track_1();
ALTER TABLE public.t ENABLE ALWAYS TRIGGER dbscan_db_1_update;
ALTER TABLE ONLY dbscan_db.baselines
    ADD CONSTRAINT baselines_job_id_fkey FOREIGN KEY (job_id) REFERENCES dbscan_db.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY dbscan_db.runs
    ADD CONSTRAINT runs_job_fkey FOREIGN KEY (job) REFERENCES dbscan_db.jobs(name) ON DELETE CASCADE;
ALTER TABLE dbscan_db.log_1 ENABLE ROW LEVEL SECURITY;
ALTER TABLE dbscan_db.state_1 ENABLE ROW LEVEL SECURITY;
GRANT USAGE ON SCHEMA dbscan_db TO PUBLIC;
REVOKE ALL ON FUNCTION dbscan_db.only_the_owner() FROM PUBLIC;
REVOKE ALL ON FUNCTION dbscan_db.request_run(name text) FROM PUBLIC;
REVOKE ALL ON PROCEDURE dbscan_db.run_and_wait(IN name text, IN timeout interval, IN worker_timeout interval) FROM PUBLIC;
REVOKE ALL ON FUNCTION dbscan_db.track_1() FROM PUBLIC;

-- name: select_baseline
SELECT *, now(), made_at < now() - $2::interval AS stale FROM dbscan_db.baselines WHERE job_id = $1::int;

-- name: add_baseline
INSERT INTO dbscan_db.baselines (job_id, made_at, facts, roles, clusters, distance)
VALUES ($1::int, now(), $2::text::jsonb, $3::int8[], $4::int8, $5);

-- name: update_baseline
UPDATE dbscan_db.baselines SET roles = $2::int8[], clusters = $3::int8 WHERE job_id = $1::int;

-- name: create_state
CREATE {unlogged} TABLE {state} AS SELECT {key}, NULL::int8 AS __label, NULL::text AS __role FROM {table} WITH NO DATA;

-- name: index_state
ALTER TABLE {state} ADD PRIMARY KEY ({keys}), ENABLE ROW LEVEL SECURITY;
CREATE INDEX ON {state} (__label) WHERE __label IS NOT NULL;
CREATE INDEX ON {state} ({keys}) WHERE __role = 'border';
ANALYZE {state} (__label, __role);
CREATE {unlogged} TABLE {sizes} AS SELECT __label, count(*) AS __size FROM {state} WHERE __label IS NOT NULL GROUP BY __label;
ALTER TABLE {sizes} ADD PRIMARY KEY (__label), ENABLE ROW LEVEL SECURITY;

-- name: delete_state_rows
-- Deletes the keys in {keyed} from the state, and updates the cluster sizes.
WITH gone AS (DELETE FROM {state} s USING {keyed} b WHERE {same_key} RETURNING s.__label)
UPDATE {sizes} z SET __size = __size - g.rows
FROM (SELECT __label, count(*) AS rows FROM gone GROUP BY __label) g WHERE z.__label = g.__label;

-- name: insert_state_rows
WITH added AS (INSERT INTO {state} SELECT {keys}, __label, __role FROM {keyed} WHERE __role IS NOT NULL RETURNING __label)
INSERT INTO {sizes} AS z SELECT __label, count(*) FROM added WHERE __label IS NOT NULL GROUP BY __label
ON CONFLICT (__label) DO UPDATE SET __size = z.__size + excluded.__size;

-- name: delete_empty_sizes
DELETE FROM {sizes} WHERE __size = 0;

-- name: row_id
-- Within one snapshot, a row's physical location identifies it, whatever its key: 16 bits of partition and 48 of ctid.
('x' || encode(tidsend(ctid), 'hex'))::bit(48)::int8 + (coalesce(array_position({table_oids}, tableoid), 0)::int8 << 48)

-- name: rows_by_id
-- The rows with the ids in an array, which are numbered as __nth.
(SELECT __nth, r.* FROM unnest({ids}) WITH ORDINALITY AS __row_ids (__row_id, __nth), LATERAL (
    SELECT * FROM ({rows}) r
    WHERE __tid = ('(' || ((__row_id >> 16) & 4294967295) || ',' || (__row_id & 65535) || ')')::tid
        AND __oid = ({table_oids})[__row_id >> 48]
    OFFSET 0) r)

-- name: previous_label_join
-- The stored label and role of the row b. Here and below, OFFSET 0 keeps the planner to one index search for each row.
LEFT JOIN LATERAL (SELECT coalesce(__label, 0) AS __was, {role_number} AS __was_role
    FROM {state} s WHERE {same_key} OFFSET 0) past ON true

-- name: previous_label_column_join
-- The same for a usable row b that has not changed, from its own label and the small index of borders.
-- That saves two random page reads for each neighbor, which would be half the time of a repair.
CROSS JOIN LATERAL (SELECT coalesce(b.__written, 0) AS __was, CASE WHEN b.__written IS NULL THEN 3
    WHEN EXISTS (SELECT FROM {state} s WHERE {same_key} AND s.__role = 'border' OFFSET 0) THEN 2
    ELSE 1 END AS __was_role) past

-- name: select_logged_rows
-- The keys in the log, each with its current row if it has one. Its previous label is in select_old_rows.
SELECT s.*, b.*, 0 AS __was, 0 AS __was_role
FROM (SELECT DISTINCT {key} FROM {log}) s LEFT JOIN LATERAL (
    SELECT {values}, CASE WHEN __usable THEN {faulty} END AS __faulty FROM ({rows}) b WHERE {same_key} OFFSET 0) b ON true

-- name: select_old_rows
-- Every earlier version of a row that the last run used. One of them is the version that it saw.
SELECT -row_number() OVER () AS __id, b.*, past.*
FROM (SELECT ctid AS __tid, tableoid AS __oid, {columns}, * FROM {log} WHERE __old) b {past}
WHERE __was_role < 4 AND CASE WHEN __usable THEN NOT ({faulty}) END

-- name: range_query
-- The range query for the seeds a.
(SELECT * FROM (
    SELECT a.__id AS __seed, b.*{past_columns}
    FROM (SELECT a.*, {window} AS __window FROM {seeds} a OFFSET 0) a
    CROSS JOIN LATERAL (SELECT {values}, {distance} AS __distance FROM ({rows}) b
        WHERE (b.__tid, b.__oid) <> (a.__tid, a.__oid) AND {conditions} {fence}) b
    {past}
    WHERE b.__usable
    LIMIT {row_limit}) pairs {order})

-- name: invalid_pair
(SELECT {invalid} FROM (SELECT a.__shape) r) OR (SELECT {invalid} FROM (SELECT b.__shape) r)

-- name: select_decisions
-- The rows that were reviewed individually, and the changed rows that are skipped or gone.
SELECT b.*, coalesce(__was, 0) AS __was, coalesce(__was_role, 0) AS __was_role
FROM (SELECT {keys}, __cluster, __new_role, __changed = 1 AS __changed
    FROM {decided} r
    JOIN unnest({clusters}, {roles}, {changed}) WITH ORDINALITY AS decided (__cluster, __new_role, __changed, __nth) USING (__nth)
    UNION ALL
    SELECT {keys}, -1, CASE WHEN __id IS NULL THEN 0 ELSE 4 END, true FROM {logged} WHERE __usable IS NOT TRUE) b
{past}

-- name: decisions_with_unreviewed
-- The decisions, and the other rows of some earlier clusters, which go to their successors.
(TABLE {decisions} UNION ALL
SELECT {keys}, __successor, {role_number}, false, __label, {role_number}
FROM unnest({earlier}, {successors}) AS successors (__old, __successor), LATERAL (SELECT * FROM {state} WHERE __label = __old OFFSET 0) b
WHERE NOT EXISTS (SELECT FROM {decisions} s WHERE {same_key} OFFSET 0))

-- name: clusters_by_first_core
-- Some new clusters, in order of smallest core key.
(SELECT * FROM (
    SELECT DISTINCT ON (__cluster) * FROM {rows} r WHERE __new_role = 1 AND __cluster = ANY ({clusters})
    ORDER BY __cluster, {key_order}) firsts
ORDER BY {key_order})

-- name: select_relabeled_rows
-- The rows that changed, or whose label or role does. A new cluster's label is 0 if it is too small.
SELECT {keys}, nullif(__now, 0) AS __label, ({role_names}::text[])[__now_role] AS __role, __now, __now_role, __was, __was_role
FROM {rows} r, coalesce(({labels})[__cluster + 1], 0) AS __now,
    LATERAL (SELECT CASE WHEN __now = 0 AND __cluster >= 0 THEN 3 ELSE __new_role END AS __now_role) role
WHERE __changed OR (__now, __now_role) <> (__was, __was_role)

-- name: select_output_changes
-- Compares with the output itself, where another session may have overwritten the label of a changed row.
SELECT {keys}, __label, __role FROM {relabeled} s
LEFT JOIN LATERAL (SELECT __label AS __has, __role::text AS __has_role FROM ({labeled}) b WHERE {same_key} OFFSET 0) b ON true
WHERE __label IS DISTINCT FROM __has OR {has_roles} AND __role IS DISTINCT FROM __has_role

-- name: select_members
-- All rows of some clusters, once the relabeled ones are stored.
SELECT {id} AS __id, * FROM (
    SELECT b.* FROM unnest({labels}) AS __selected, LATERAL (SELECT * FROM {state} WHERE __label = __selected OFFSET 0) b
    WHERE NOT EXISTS (SELECT FROM {relabeled} s WHERE {same_key})
    UNION ALL SELECT {keys}, __label, __role FROM {relabeled} WHERE __label IS NOT NULL) m

-- name: member_rows
(SELECT s.__id, b.* FROM {members} s, LATERAL (SELECT * FROM ({rows}) b WHERE {same_key} OFFSET 0) b)

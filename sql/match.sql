-- name: count_moved
-- An id above {highest_carried_id} is new in this run. Equal bytes, the usual case, need no call to GEOS.
SELECT count(*) AS carried, count(*) FILTER (WHERE ({condition} AND CASE WHEN t.outline::bytea = s.outline::bytea
    THEN true ELSE {postgis}.ST_Intersects(t.outline, s.outline) END) IS NOT TRUE) AS moved
FROM {stored} t JOIN {staged} s USING (cluster_id)
WHERE cluster_id <= {highest_carried_id} AND t.outline IS NOT NULL AND s.outline IS NOT NULL;

-- name: select_stored_ids
SELECT coalesce(array_agg(cluster_id ORDER BY cluster_id) FILTER (WHERE size > 0), ARRAY[]::int8[]) AS live_ids,
    coalesce(max(cluster_id), 0) AS highest_id
FROM {summary};

-- name: renumber_clusters
UPDATE {staged} SET {assignments} FROM unnest($1::int8[], $2::int8[]) AS ids (old_id, new_id)
WHERE cluster_id = ids.old_id AND ids.old_id <> ids.new_id;

-- name: transformed_outlines
-- OFFSET 0 transforms each outline once.
(SELECT {columns}, {postgis}.ST_Transform(outline, {srid}) AS outline
FROM {summary} t WHERE {postgis}.ST_SRID(outline) <> 0 AND {condition} OFFSET 0)

-- name: partitioned_outlines
-- The stored and staged outlines, ordered by a number that rows share if they are equal in {equal_columns}.
SELECT dense_rank() OVER (ORDER BY {key_names}) AS partition_number, is_staged, id, greatest(size, 1) AS size,
    start_time, end_time, {postgis}.ST_AsBinary(outline) AS wkb
FROM (SELECT false, {id}, size, outline, {times}, {equal_columns} FROM {stored} t
    UNION ALL SELECT true, {id}, size, outline, {times}, {equal_columns} FROM {staged} s
    ) outlines (is_staged, id, size, outline, start_time, end_time, {key_names})
WHERE id > 0 AND outline IS NOT NULL
ORDER BY 1;

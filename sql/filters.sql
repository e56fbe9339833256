-- name: count_labeled_rows
-- Counts the source's rows that have a label, those of them that fail the filter, and all that pass it.
SELECT count(*) FILTER (WHERE is_labeled) AS stored_count,
    count(*) FILTER (WHERE is_labeled AND NOT passes) AS excluded_count,
    count(*) FILTER (WHERE passes) AS selected_count
FROM (SELECT {is_labeled} AS is_labeled, {where} IS TRUE AS passes FROM {source} OFFSET 0) r;

-- name: count_hot_spots
-- The same counts for the 20 largest hot spots that still have their rows: one is excluded if the filter leaves under half its size.
WITH spots AS MATERIALIZED (
    SELECT row_number() OVER () AS number, size, outline::{postgis}.geometry AS outline
    FROM (SELECT size, outline FROM {table} WHERE size > 0 ORDER BY size DESC LIMIT 20) largest
), counts AS (
    SELECT s.size, count(*) FILTER (WHERE r.passes) AS selected_count
    FROM spots s JOIN (SELECT {geometry}::{postgis}.geometry AS shape, {where} IS TRUE AS passes FROM {source}) r
        ON r.shape OPERATOR({postgis}.&&) s.outline
    GROUP BY s.number, s.size HAVING 2 * count(*) >= s.size)
SELECT count(*) AS stored_count, count(*) FILTER (WHERE 2 * selected_count < size) AS excluded_count,
    coalesce(sum(selected_count), 0)::int8 AS selected_count
FROM counts;

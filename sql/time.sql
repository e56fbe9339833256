-- Each expression is NULL for an impossible value and never raises, since the server may evaluate it on any row.

-- name: text
btrim({column}::text) COLLATE "C"

-- name: integer_from_number
CASE WHEN {value} BETWEEN 0 AND 9999 THEN CASE WHEN {value} = {value}::int THEN {value}::int END END

-- name: integer_from_text
CASE WHEN {value} ~ '^[0-9]{{1,4}}$' THEN {value}::int END

-- name: seconds_from_number
CASE WHEN {value} BETWEEN 0 AND 60 THEN {value}::float8 END

-- name: seconds_from_text
CASE WHEN {value} ~ '^[0-9]{{1,2}}([.][0-9]{{1,9}})?$' THEN {value}::float8 END

-- name: date_from_parts
-- A day beyond the end of its month gives a date in the next month.
(SELECT CASE WHEN y >= 1 AND m BETWEEN 1 AND 12 AND d BETWEEN 1 AND 31 THEN
        CASE WHEN date_part('month', make_date(y, m, 1) + (d - 1)) = m THEN make_date(y, m, d) END END
    FROM (SELECT {year} AS y, {month} AS m, {day} AS d OFFSET 0) parts)

-- name: date_from_text
CASE WHEN {value} ~ '^[0-9]{{4}}-[0-9]{{1,2}}(-[0-9]{{1,2}})?$' THEN {date} END

-- name: date_field
split_part({value} || '-1', '-', {position})::int

-- name: time_from_parts
(SELECT CASE WHEN h < 24 AND m < 60 AND s < 60 THEN make_time(h, m, s) END
    FROM (SELECT {hour} AS h, {minute} AS m, {second} AS s OFFSET 0) parts)

-- name: time_from_text
CASE WHEN {value} ~ '^([01]?[0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.][0-9]{{1,9}})?)?$' THEN {value}::time
    ELSE {hhmm} END

-- name: timestamp_from_text
CASE WHEN {value} ~ ('^[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}'
        || '([T ]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.][0-9]{{1,9}})?)?)?$') AND {date} IS NOT NULL
    THEN {value}::timestamp END

-- name: timestamptz_from_text
CASE WHEN {value} ~ ('^[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}[T ]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.][0-9]{{1,9}})?)?'
        || ' ?(Z|[-+](0[0-9]|1[0-5])(:?[0-5][0-9])?)$') AND {date} IS NOT NULL
    THEN {value}::timestamptz END

-- name: infer_type
SELECT CASE WHEN bool_or({value} ~ ':.*[-+Z]') THEN 'timestamptz'
    WHEN bool_or({value} LIKE '%:%') THEN 'timestamp' ELSE 'date' END AS type
FROM {table} WHERE {where};

-- name: select_in_parts
-- Packs the rows in parts of about {part} bytes.
SELECT {fields}
FROM (SELECT *, sum({size}) OVER (ROWS UNBOUNDED PRECEDING) / {part} AS __part
    FROM (SELECT {send_columns} FROM {rows} OFFSET 0) send_columns) sized
GROUP BY {group_by} ORDER BY __part;

-- name: group_values
-- The empty branch gives the values their columns' collations.
SELECT {side} AS side, source_row, {casts} FROM unnest({arrays}) WITH ORDINALITY AS arguments ({groups}, source_row)
UNION ALL SELECT 0, 0, {groups} FROM {rows} r WHERE false

-- name: group_numbers
(SELECT ordinal, min(ordinal) OVER (PARTITION BY {groups}) AS number
FROM (SELECT *, row_number() OVER (ORDER BY side, source_row) - 1 AS ordinal FROM ({values}) typed) ordinals) numbered

-- name: point_strip_condition
{postgis}.ST_DWithin(__stored, {postgis}.ST_MakeEnvelope({west}, -{edge}, {east}, {edge}, {srid}), 0)

-- name: shape_strip_condition
__stored OPERATOR({postgis}.&&) {postgis}.ST_MakeEnvelope({west}, -{edge}, {east}, {edge}, {srid})

-- name: wedge_condition
-- A geography polygon's edges bulge, so the index is searched by a cap around the wedge, on the sphere.
({shape}::{postgis}.geometry::point)[0] BETWEEN {west} AND {east}
AND {postgis}.ST_DWithin({shape},
    {postgis}.ST_SetSRID({postgis}.ST_MakePoint(({west} + {east}) / 2, 0), {srid})::{postgis}.geography,
    112000 * greatest(({east} - {west}) / 2, 90), false)

-- name: linear_geometry
-- Files often bring curve types that hold no arc. As plain lines and polygons, the client can measure them.
CASE WHEN {postgis}.ST_GeometryType({shape}) NOT IN ('ST_CompoundCurve', 'ST_CurvePolygon', 'ST_MultiCurve', 'ST_MultiSurface')
        THEN {shape}
    WHEN {postgis}.ST_AsText({shape}, 0) ~ 'CIRCULAR' THEN {shape}
    ELSE {postgis}.ST_CurveToLine({shape}) END

-- name: wkb
{postgis}.ST_AsBinary({shape}, 'NDR')

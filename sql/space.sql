-- name: unwrapped_point
CASE WHEN {postgis}.ST_GeometryType({shape}::{postgis}.geometry) = 'ST_MultiPoint'
        AND {postgis}.ST_NumGeometries({shape}::{postgis}.geometry) < 2
    THEN {postgis}.ST_GeometryN({shape}::{postgis}.geometry, 1) ELSE {shape}::{postgis}.geometry END::{postgis}.{type}

-- name: point_usable_condition
-- Another shape, added since the rows were seen to be points, counts as usable so that validation reports it.
CASE WHEN {postgis}.ST_GeometryType({shape}) = 'ST_Point' THEN {test} ELSE NOT {postgis}.ST_IsEmpty({shape}) END

-- name: feature_point
-- Clamped to the range of the index's single-precision boxes, which never moves two rows apart.
{postgis}.ST_MakePoint(least(greatest({x}, -1e38), 1e38), least(greatest({y}, -1e38), 1e38))

-- name: finite_point
-- NULL for an empty point, false for NaN and infinity.
{shape}::point <@ box '(-1e308, -1e308), (1e308, 1e308)'

-- name: finite_shape
-- A vertex that is not finite makes the length of its line or ring non-finite.
CASE WHEN {postgis}.ST_IsEmpty({shape}) THEN false
    WHEN {postgis}.GeometryType({shape}) IN ('POLYGON', 'MULTIPOLYGON') THEN {postgis}.ST_Perimeter({shape}) < 'Infinity'
    WHEN {postgis}.GeometryType({shape}) IN ('LINESTRING', 'MULTILINESTRING') THEN {postgis}.ST_Length({shape}) < 'Infinity'
    ELSE {postgis}.ST_AsText({postgis}.ST_Force2D({shape}), 0) !~ 'NaN|Inf' END

-- name: finite_height
coalesce(abs({postgis}.ST_ZMin({shape})) + abs({postgis}.ST_ZMax({shape})) < 'Infinity', true)

-- name: area
CASE WHEN {usable} THEN abs({postgis}.ST_Area({shape})) END

-- name: within
{postgis}.ST_DWithin(a.__shape, b.__shape, {eps})

-- name: within_by_distance
-- On geography shapes that it has not cached, ST_DWithin tries every pair of edges, and may return another result. ST_Distance always searches a tree, but rounds.
(SELECT CASE WHEN abs(distance - {eps}) > 1e-6 THEN distance < {eps}
    ELSE {postgis}.ST_DWithin(a.__shape, b.__shape, {eps}) END
FROM (SELECT {postgis}.ST_Distance(a.__shape, b.__shape) AS distance OFFSET 0) measured)

-- name: scale_z
{postgis}.ST_Scale({shape}, 1, 1, {factor})

-- name: within_3d
{postgis}.ST_3DDWithin({a}, {b}, {eps})

-- name: intersects
-- GEOS can fail on an invalid polygon or a collection, where PostGIS's own distance still answers.
CASE WHEN {invalid} THEN {postgis}.ST_DWithin(a.__shape, b.__shape, 0)
    ELSE {postgis}.ST_Intersects(a.__shape, b.__shape) END

-- name: intersects_geography
{postgis}.ST_Intersects(a.__shape, b.__shape)

-- name: invalid
CASE WHEN {postgis}.ST_GeometryType(__shape) IN ('ST_GeometryCollection', 'ST_PolyhedralSurface', 'ST_Tin', 'ST_Triangle')
    THEN true ELSE NOT {postgis}.ST_IsValid(__shape) END

-- name: distance
{postgis}.ST_Distance(a.__shape, b.__shape)

-- name: distance_3d
{postgis}.ST_3DDistance({a}, {b})

-- name: find_non_point
SELECT true AS has_non_point FROM {table} WHERE {where} AND {postgis}.ST_GeometryType({shape}) <> 'ST_Point' LIMIT 1;

-- name: get_first_srid
SELECT {postgis}.ST_SRID({shape}) AS srid FROM {table} WHERE {where} AND NOT {postgis}.ST_IsEmpty({shape}) LIMIT 1;

-- name: moments
-- Summed as decimals, so that the order of the rows cannot change the last bit.
ARRAY[avg({value}::numeric)::float8, stddev_pop({value}::numeric)::float8]

-- name: out_of_range_condition
-- A quick test comes first. The margin tolerates rounding in published world outlines.
CASE WHEN {inside} THEN false
    ELSE greatest(-180 - {postgis}.ST_XMin({shape}), {postgis}.ST_XMax({shape}) - {east}) > 1e-10
        OR greatest(-{postgis}.ST_YMin({shape}), {postgis}.ST_YMax({shape})) > 90 + 1e-10 END

-- name: point_in_range
{shape}::point <@ box(point(-180, -90), point({east}, 90))

-- name: shape_in_range
{shape} OPERATOR({postgis}.@) {postgis}.ST_MakeEnvelope(-180, -90, {east}, 90)

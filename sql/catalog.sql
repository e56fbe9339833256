-- name: find_table
-- The first of the candidates ($1 schemas, $2 names) that exists, or else where the first would be created.
SELECT coalesce(n.nspname, candidate.schema, current_schema())::text AS schema, candidate.name, c.oid
FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS candidate (schema, name, ordinal)
LEFT JOIN pg_class c ON c.relname::text = candidate.name
    AND c.oid = to_regclass(concat(quote_ident(candidate.schema) || '.', quote_ident(candidate.name)))
LEFT JOIN pg_namespace n ON n.oid = c.relnamespace
ORDER BY c.oid IS NULL, candidate.ordinal
LIMIT 1;

-- name: list_table_names
-- The candidates to suggest for a mistyped table name.
SELECT n.nspname AS schema, c.relname AS name, c.oid
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname !~ '^(pg_|information_schema$)';

-- name: family
-- A table and its descendants.
WITH RECURSIVE family AS (
    SELECT {root} AS oid
    UNION
    SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid)

-- name: table
-- What kind of relation the root is, and what this role may do with it.
{family}
SELECT c.oid,
    c.relkind::text AS kind,
    c.relpersistence = 't' AS temporary,
    c.relkind = 'r' AND members.number > 1 AS inherited,
    members.stored,
    members.pages,
    members.size,
    pg_has_role(c.relowner, 'USAGE') AS owned,
    has_table_privilege(c.oid, 'SELECT') AND c.relkind IN ('r', 'p', 'v') AS lockable,
    row_security_active(c.oid) AS hides_rows,
    EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid AND ev_type = '2' AND ev_enabled <> 'D') AS has_update_rule,
    obj_description(c.oid, 'pg_class') AS comment,
    members.files,
    c.relnatts AS attribute_count
FROM pg_class c, LATERAL (
    SELECT count(*) AS number,
        bool_and(m.relkind IN ('r', 'p', 'm')) AS stored,
        max(pg_relation_size(m.oid)) / current_setting('block_size')::int AS pages,
        sum(pg_table_size(m.oid))::int8 AS size,
        array_agg(concat(m.oid, ' ', pg_relation_filenode(m.oid))) AS files
    FROM family JOIN pg_class m USING (oid)) members
WHERE c.oid = {root};

-- name: columns
-- Domains are followed down to their base type.
WITH RECURSIVE typed AS (
    SELECT attnum, atttypid AS type, atttypmod AS modifier
    FROM pg_attribute WHERE attrelid = {root} AND attnum > 0 AND NOT attisdropped
    UNION ALL
    SELECT attnum, typbasetype, typtypmod FROM typed JOIN pg_type ON oid = type AND typtype = 'd')
SELECT a.attname AS name,
    t.typname AS type,
    format_type(typed.type, typed.modifier) AS declared,
    a.attnotnull AS not_null,
    a.attcollation <> 0 AS collatable,
    a.attgenerated <> '' OR a.attidentity <> '' AS generated,
    col_description(a.attrelid, a.attnum) AS comment,
    a.attnum AS number,
    coalesce((SELECT format(' COLLATE %s.%I', collnamespace::regnamespace, collname)
        FROM pg_collation WHERE oid = a.attcollation AND oid <> t.typcollation), '') AS collation,
    (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = a.attrelid AND adnum = a.attnum) AS default,
    EXISTS (SELECT FROM pg_constraint WHERE conrelid = a.attrelid AND a.attnum = ANY (conkey)) AS constrained
FROM typed
JOIN pg_type t ON t.oid = typed.type AND t.typtype <> 'd'
JOIN pg_attribute a ON a.attrelid = {root} AND a.attnum = typed.attnum
ORDER BY a.attnum;

-- name: indexes
-- The indexes that cover every row; the primary key comes first.
SELECT i.indisunique AND i.indexprs IS NULL AS is_unique,
    i.indisprimary AS is_primary,
    ARRAY(SELECT a.attname::text
        FROM unnest(i.indkey[:i.indnkeyatts - 1]) WITH ORDINALITY AS k (attnum, ordinal)
        JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = k.attnum
        ORDER BY k.ordinal) AS columns,
    -- A plain = misses an index with another collation, or whose operators are off the search path.
    NOT EXISTS (SELECT
        FROM unnest(i.indkey::int2[], i.indclass::oid[], i.indcollation::oid[]) AS k (attnum, class, collated)
        JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = k.attnum
        WHERE NOT pg_opclass_is_visible(k.class) OR k.collated <> a.attcollation) AS serves_equality,
    o.opcname AS operators,
    pg_get_indexdef(i.indexrelid, 1, true) AS leading
FROM pg_index i JOIN pg_opclass o ON o.oid = i.indclass[0]
WHERE i.indrelid = {root} AND i.indisvalid AND i.indpred IS NULL
ORDER BY i.indisprimary DESC, i.indnkeyatts, i.indexrelid;

-- name: triggers
-- The enabled triggers that a write to the root can fire, apart from those of dbscan_db's jobs.
{family}
SELECT t.tgname AS name, t.tgtype AS events,
    ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = t.tgrelid AND attnum = ANY (t.tgattr)) AS columns
FROM family JOIN pg_trigger t ON t.tgrelid = family.oid
WHERE (t.tgrelid = {root} OR t.tgtype & 1 = 1) AND NOT t.tgisinternal AND t.tgenabled IN ('O', 'A')
    AND (SELECT pronamespace::regnamespace::text FROM pg_proc WHERE oid = t.tgfoid) <> 'dbscan_db';

-- name: find_column_conflicts
-- Conflicts with adding the columns $2 in $1: a publication that would send them to subscribers, or a child
-- whose own column of that name would be merged with the output. A publication with a column list sends no new column.
-- Its prattrs is read through JSON, because PostgreSQL 14 lacks it.
{family}
SELECT (SELECT min(p.pubname::text)
        FROM pg_publication_tables p
        JOIN pg_namespace n ON n.nspname = p.schemaname
        JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = p.tablename
        WHERE c.oid IN (SELECT oid FROM family UNION SELECT relid FROM pg_partition_ancestors($1::oid::regclass))
            AND NOT EXISTS (SELECT FROM pg_publication_rel r JOIN pg_publication pub ON pub.oid = r.prpubid
                WHERE pub.pubname = p.pubname AND r.prrelid = c.oid AND to_jsonb(r) ->> 'prattrs' IS NOT NULL)
    ) AS publication,
    (SELECT min(format('%s.%I', attrelid::regclass, attname))
        FROM pg_attribute JOIN family ON attrelid = family.oid WHERE attname = ANY ($2::text[]) AND attrelid <> $1 AND attnum > 0)
        AS child,
    (SELECT min(inhparent::regclass::text)
        FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid WHERE c.oid = $1 AND c.relispartition) AS parent;

-- name: list_foreign_keys
-- The foreign keys that refer to $1.
SELECT conrelid::regclass::text AS name,
    has_table_privilege(conrelid, 'SELECT') AND has_schema_privilege(r.relnamespace, 'USAGE')
        AND NOT row_security_active(conrelid) AS readable,
    pairs.*
FROM pg_constraint c JOIN pg_class r ON r.oid = conrelid, LATERAL (
    SELECT array_agg(referencing.attname::text) AS columns, array_agg(referenced_key.attname::text) AS referenced
    FROM unnest(conkey, confkey) AS k (referencing, referenced_key)
    JOIN pg_attribute referencing ON referencing.attrelid = conrelid AND referencing.attnum = k.referencing
    JOIN pg_attribute referenced_key ON referenced_key.attrelid = confrelid AND referenced_key.attnum = k.referenced_key) pairs
WHERE contype = 'f' AND confrelid = $1::oid AND conparentid = 0;

-- name: check_shared_rows
-- Whether writing to $1 would write to the source $2: it is the source, a table under a view, or a relative.
WITH RECURSIVE edges (upper, lower) AS (
    SELECT r.ev_class, d.refobjid
    FROM pg_rewrite r JOIN pg_depend d
        ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid AND d.refclassid = 'pg_class'::regclass
    UNION ALL SELECT inhparent, inhrelid FROM pg_inherits
    UNION ALL SELECT inhrelid, inhparent FROM pg_inherits
), reached AS (
    SELECT $2::oid AS oid
    UNION
    SELECT lower FROM edges JOIN reached ON upper = reached.oid)
SELECT $1::oid IN (SELECT oid FROM reached) AS shared;

-- name: check_create_privilege
-- NULL if there is no schema $1.
SELECT (SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = $1) AS allowed;

-- name: find_crs
SELECT auth_name, auth_srid, srtext, proj4text FROM {postgis}.spatial_ref_sys WHERE srid = $1::int;

-- name: find_publication
-- A publication FOR ALL TABLES, or FOR TABLES IN SCHEMA $1. The catalog of the second kind is new in PostgreSQL 15,
-- so its rows are found through their dependencies.
SELECT min(p.pubname::text) AS publication
FROM pg_publication p
WHERE p.puballtables OR EXISTS (SELECT
    FROM pg_depend member JOIN pg_depend of_schema USING (classid, objid)
    JOIN pg_namespace n ON of_schema.refclassid = 'pg_namespace'::regclass AND n.oid = of_schema.refobjid
    WHERE member.refclassid = 'pg_publication'::regclass AND member.refobjid = p.oid AND n.nspname = $1::text);

-- name: find_restricted_roles
-- The roles that could read a new table in the schema $1 without a GRANT, but not all rows of the tables $2.
-- grantees has those of the default privileges, as SQL. A view or a foreign table may show each role other rows.
WITH sources AS (
    SELECT oid, relnamespace, relowner, relkind, relrowsecurity, relforcerowsecurity FROM pg_class WHERE oid = ANY ($2::oid[])
), readers AS (
    SELECT oid, rolname, rolbypassrls FROM pg_roles WHERE NOT rolsuper AND NOT pg_has_role(oid, current_user, 'USAGE')
    UNION ALL SELECT 0, 'public', false
), checks AS (
    SELECT r.oid, r.rolname,
        s.relkind IN ('r', 'p', 'm') AND has_table_privilege(r.rolname, s.oid, 'SELECT')
            AND has_schema_privilege(r.rolname, s.relnamespace, 'USAGE') AS may_select,
        s.relrowsecurity AND NOT r.rolbypassrls
            AND (s.relforcerowsecurity OR NOT pg_has_role(r.oid, s.relowner, 'USAGE')) AS has_row_security
    FROM readers r, sources s
), grantees AS (
    SELECT DISTINCT grantee FROM pg_default_acl d, aclexplode(d.defaclacl)
    WHERE pg_get_userbyid(d.defaclrole) = current_user AND grantee <> d.defaclrole AND d.defaclobjtype = 'r'
        AND d.defaclnamespace IN (0, (SELECT oid FROM pg_namespace WHERE nspname = $1::text)))
SELECT (SELECT string_agg(CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, ', ' ORDER BY grantee)
        FROM grantees
        -- A member inherits its group's privileges, but not BYPASSRLS.
        WHERE EXISTS (SELECT FROM checks c WHERE (has_row_security OR NOT may_select)
            AND (c.oid = grantee OR (grantee <> 0 AND c.oid <> 0 AND pg_has_role(c.oid, grantee, 'USAGE'))))
    ) AS grantees,
    EXISTS (SELECT FROM checks c
        WHERE has_row_security AND c.rolname <> 'pg_read_all_data' AND pg_has_role(c.oid, 'pg_read_all_data', 'USAGE')
    ) AS has_global_reader;

-- name: list_local_columns
-- The columns named $2 in the tables $1, apart from inherited ones.
SELECT attrelid AS oid, format('%s.%I', relnamespace::regnamespace, relname) AS table_name, attname::text AS name,
    col_description(attrelid, attnum) AS comment
FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
WHERE attrelid = ANY ($1::oid[]) AND attname = ANY ($2::text[]) AND attinhcount = 0
ORDER BY attrelid, attnum;

"""Output tables, which are created with restricted access and refreshed in place.

A refresh preserves grants, views and user-defined columns.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import psycopg
from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.errors import InputError
from dbscan_db.postgis.catalog import (
    SPATIAL_TYPES,
    Table,
    TableColumn,
    build_describe_queries,
    build_hierarchy_query,
    lookup_tables,
    parse_table_description,
)
from dbscan_db.postgis.connect.executor import BoundQuery
from dbscan_db.postgis.connect.transport import QueryResult
from dbscan_db.postgis.metadata import OutputMetadata, parse_metadata
from dbscan_db.postgis.names import TableName, format_identifier
from dbscan_db.postgis.statements import compose_sql, join_with_and, join_with_commas, load_statement
from dbscan_db.postgis.write.locks import build_publication_error
from dbscan_db.postgis.write.output import (
    OutputLocks,
    check_unchanged,
    translate_missing_objects,
)
from dbscan_db.progress import log


class _AccessRestriction(NamedTuple):
    """The statements that restrict access to a new table, and the warnings that explain them."""

    statements: list[Composable]
    """The statements to run in the transaction that creates the table."""
    warnings: list[str]


def _plan_restriction(roles: Any, table: TableName, source_tables: Sequence[Table]) -> _AccessRestriction:
    """Return what keeps `table`, once created, from the roles that cannot read all rows of `source_tables`.

    `roles` is the row of catalog.find_restricted_roles.
    Only implicit access is removed: default privileges and pg_read_all_data. A later GRANT works as usual.
    """
    source_names = " and ".join(dict.fromkeys(map(str, source_tables)))
    restriction = _AccessRestriction([], [])
    if roles.grantees:
        restriction.statements.append(compose_sql(t"REVOKE ALL ON {table.sql} FROM {SQL(roles.grantees)}"))
        restriction.warnings.append(
            f"Default privileges on {table} are revoked from roles that may not see every row of {source_names}; "
            f"to let them read it, run: GRANT SELECT ON {table} TO {roles.grantees}"
        )
    if roles.has_global_reader:
        restriction.statements.extend(
            load_statement(f"write.{name}", table=table.sql)
            for name in ("enable_row_security", "create_policy")
        )
        restriction.warnings.append(
            f"Row-level security hides {table} from members of pg_read_all_data, as it applies to {source_names}; "
            f"to let them read it, run: ALTER TABLE {table} DISABLE ROW LEVEL SECURITY"
        )
    return restriction


class KeyedTable:
    """An output table with one row per key.

    Call `acquire_table`; then, in the write's transaction, run `build_locks` and call `refresh_rows`.
    An obsolete row is retained if it has a value in a user-defined column, or if a foreign key references it.
    """

    def __init__(self, output_locks: OutputLocks, table: Any) -> None:
        self._output_locks, self._session = output_locks, output_locks.session
        (self._lookup_result,) = lookup_tables(self._session, table)
        self.existing = self._lookup_result if isinstance(self._lookup_result, Table) else None
        self.name = (
            self._lookup_result.name if isinstance(self._lookup_result, Table) else self._lookup_result
        )
        self.sql = self.name.sql
        self.reused_table: Table | None = None
        """The existing table, unless it will be recreated."""
        self.stored_metadata: OutputMetadata | None = None
        """The stored metadata, if it was written for this table."""
        self.source_tables = [output_locks.source.table]
        """The tables that its rows are derived from. If it is created, they decide which default privileges it keeps."""
        self._obsolete_columns: list[str] = []
        self._restricted_roles: Any = None

    def __str__(self) -> str:
        return str(self.name)

    def acquire_table(
        self,
        holds: str,
        key: Sequence[str],
        types: Mapping[str, str],
        optional: Collection[str] = (),
        addable: Collection[str] = (),
    ) -> None:
        """Lock the table, and raise InputError unless this run may create, reuse or replace it.

        `types` has each column's SQL type, including those of `key`. Geometry columns get a spatial index.
        `optional` are the columns that other options would write. They count as output columns if no metadata
        lists those. Missing `addable` columns are added without `overwrite`.
        """
        output_locks, existing, oid = self._output_locks, self.existing, self.name.oid
        self.key, self.types = list(key), dict(types)
        schema, overlap, referrers, publication = output_locks.lock_columns(
            self.name,
            [None],
            (load_statement("catalog.check_create_privilege"), [self.name.schema]),
            (load_statement("catalog.check_shared_rows"), [oid, output_locks.source.table.name.oid]),
            (load_statement("catalog.list_foreign_keys"), [oid]),
            self._build_publication_query(),
        )
        self.metadata = replace(output_locks.create_metadata(self.name, None, holds), columns=list(types))
        self._missing_columns, self._referrers = list(types), referrers.fetchall()
        if existing:
            if overlap.fetchone().shared:
                raise InputError(
                    f"{self} holds the rows being clustered, so it cannot be an output; name a new table."
                )
            if existing.kind != "r" or existing.hides_rows:
                raise InputError(f"{self} is not a plain table that this role sees whole; name a new table.")
            self.stored_metadata = output_locks.acquire_output(existing, self.metadata)
            self._plan_schema_changes(existing, optional, addable)
        if not self.reused_table:
            if self.name.schema == "pg_temp":
                raise InputError("An output cannot be temporary; name a table in another schema.")
            if not (allowed := schema.fetchone().allowed):
                problem = "does not exist" if allowed is None else "does not let this role create tables"
                raise InputError(f"The schema of {self} {problem}; name a table in another schema.")
            if existing:
                output_locks.dropped.append(str(self))
        self._check_unpublished(publication)

    def _build_publication_query(self) -> BoundQuery:
        return load_statement("catalog.find_publication"), [self.name.schema]

    def _build_roles_query(self) -> BoundQuery:
        source_oids = [source.name.oid for source in self.source_tables]
        return load_statement("catalog.find_restricted_roles"), [self.name.schema, source_oids]

    def _check_unpublished(self, publication: QueryResult) -> None:
        """Raise InputError if a new table or column would be published to subscribers.

        `publication` is the result of `_build_publication_query`, which callers add to a batch.
        """
        if not self._missing_columns:
            return
        if self.reused_table:
            name = self._session.fetch_one(
                build_hierarchy_query("find_column_conflicts"), [self.name.oid, []]
            ).publication
        else:
            name = publication.fetchone().publication
        if name:
            statements = [
                *self._build_schema_statements(with_primary_key=True),
                *self._plan_restriction().statements,
            ]
            ddl = "; ".join(step.as_string() for step in statements)
            raise build_publication_error(
                f"A new column of {self}" if self.reused_table else str(self), name, ddl
            )

    def _plan_restriction(self) -> _AccessRestriction:
        """Return the access restriction for a new table. A reused table's privileges are left to its owner."""
        if self.reused_table:
            return _AccessRestriction([], [])
        roles = self._restricted_roles or self._session.execute_batch(self._build_roles_query())[0].fetchone()
        return _plan_restriction(roles, self.name, self.source_tables)

    def _plan_schema_changes(self, table: Table, optional: Collection[str], addable: Collection[str]) -> None:
        """Decide whether to reuse `table` as it is, alter its output columns, or recreate it."""
        metadata = parse_metadata(table.comment)  # possibly written before the table was renamed
        managed_columns = (metadata and metadata.columns) or {*self.types, *optional} - {
            *(addable if metadata else ())
        }
        compatible_columns = {
            name for name, sql_type in self.types.items() if _has_type(table.columns.get(name), sql_type)
        }
        obsolete = [
            name
            for name in table.columns
            if name in (*managed_columns, *self.types) and name not in compatible_columns
        ]
        has_unique_key = set(self.key) <= compatible_columns and any(
            index.is_unique and set(index.columns) == set(self.key) for index in table.indexes
        )
        is_compatible, problem = (
            has_unique_key and not obsolete and self.types.keys() <= {*compatible_columns, *addable},
            None,
        )
        if not is_compatible:
            problem = (
                f"does not have the columns of this output ({', '.join(map(format_identifier, self.types))})"
            )
        elif conflicting_names := [
            name for name in compatible_columns if name not in managed_columns and self._is_filled(name)
        ]:
            problem = f"has data of its own in {', '.join(map(format_identifier, conflicting_names))}"
        if problem and not self._output_locks.options.overwrite:
            raise InputError(f"{self} {problem}; write somewhere else, or add `overwrite` to replace it.")
        if is_compatible or (has_unique_key and metadata and metadata.holds == self.metadata.holds):
            self.reused_table, self._obsolete_columns = table, obsolete
            self._missing_columns = [name for name in self.types if name not in compatible_columns]

    def is_user_column(self, name: str, sql_type: str) -> bool:
        """Return whether an output table has a user-defined column `name`, other than an empty one of `sql_type`."""
        metadata = parse_metadata(self.existing.comment) if self.existing else None
        if (
            not (self.existing and metadata)
            or name not in self.existing.columns
            or name in (metadata.columns or ())
        ):
            return False
        return not _has_type(self.existing.columns[name], sql_type) or self._is_filled(name)

    def choose_column_name(
        self, name: str, sql_type: str, prefix: str, reserved: Collection[str] = ()
    ) -> str:
        """Return `name`, with `prefix` if it is `reserved` or user-defined, or if an earlier run used the prefix."""
        metadata = parse_metadata(self.existing.comment) if self.existing else None
        written = (metadata and metadata.columns) or ()
        while (
            name in reserved
            or (prefix + name in written and name not in written)
            or self.is_user_column(name, sql_type)
        ):
            name = prefix + name
        return name

    def check_addable(self, name: str, sql_type: str) -> bool:
        """Return whether the table has the column `name` or this role can add it. Log a warning if not."""
        existing = self.existing
        if existing and not existing.owned and name not in existing.columns:
            log.warning(f"Only its owner can give {self} the column {name} ({sql_type}), so it is left out.")
            return False
        return True

    def _is_filled(self, name: str) -> bool:
        filled = compose_sql(t"SELECT true FROM {self.sql} WHERE num_nonnulls({name:i}) > 0 LIMIT 1")
        return bool(self._session.fetch_one(filled))

    @property
    def present_columns(self) -> list[str]:
        """The output columns that already exist and keep their values."""
        return [name for name in self.types if name not in self._missing_columns]

    @property
    def user_columns(self) -> list[TableColumn]:
        """The user-defined columns, excluding generated and serial ones."""
        return [
            column
            for column in (self.reused_table.columns.values() if self.reused_table else ())
            if column.name not in (*self.types, *self._obsolete_columns)
            and not (column.generated or (column.default or "").startswith("nextval("))
        ]

    @property
    def may_be_in_use(self) -> bool:
        """Whether the reused table has user-defined columns or is referenced by a foreign key."""
        return bool(self.reused_table and (self.user_columns or self._referrers))

    @property
    def in_use(self) -> Composable:
        """The SQL condition that the row t has user data or is referenced by a foreign key."""
        # Compare as text, since not every type has an equality operator.
        has_user_value = SQL("t.{0}::text IS NOT NULL AND t.{0}::text IS DISTINCT FROM ({1})::{2}::text")
        conditions: list[Composable] = [
            has_user_value.format(column.sql, SQL(column.default or "NULL"), SQL(column.declared))
            for column in self.user_columns
        ]
        for referrer in self._referrers if self.reused_table else ():
            pairs = zip(map(Identifier, referrer.columns), map(Identifier, referrer.referenced), strict=True)
            join_condition = join_with_and(SQL("r.{} = t.{}").format(*pair) for pair in pairs)
            is_referenced = compose_sql(t"EXISTS (SELECT FROM {SQL(referrer.name)} r WHERE {join_condition})")
            conditions.append(is_referenced if referrer.readable else SQL("true"))
        return SQL("({})").format(SQL(" OR ").join(conditions) if conditions else SQL("false"))

    def build_locks(self, mode: str = "SHARE ROW EXCLUSIVE") -> list[Composable]:
        """Build the LOCK statements for an existing table. With the default `mode`, no writer can block the write."""
        mode = "ACCESS EXCLUSIVE" if self._missing_columns or self._obsolete_columns else mode
        return [compose_sql(t"LOCK TABLE {self.sql} IN {SQL(mode)} MODE")] if self.existing else []

    def check_unchanged(self, first: Sequence[BoundQuery] = ()) -> Table | None:
        """Run `first` and return `reused_table`. Raise Error if this table or the source changed since the read."""
        source = self._output_locks.source
        wait_for_ddl = compose_sql(t"SELECT FROM {source.table.sql} LIMIT 0")  # for DDL that the read blocked
        queries = [
            *build_describe_queries(self._session, source.table.name),
            *build_describe_queries(self._session, self.name),
            self._build_publication_query(),
            *([] if self.reused_table else [self._build_roles_query()]),
        ]
        with translate_missing_objects(str(self)):
            results = iter(self._session.execute_batch(wait_for_ddl, *first, *queries)[1 + len(first) :])
            current_source, current_output = (
                parse_table_description(results),
                parse_table_description(results),
            )
        publication = next(results)
        self._restricted_roles = None if self.reused_table else next(results).fetchone()
        check_unchanged(source.table, current_source, [column.name for column in source.inputs])
        check_unchanged(
            self._lookup_result,
            current_output,
            [*self.types, *(self.existing.columns if self.existing else ())],
        )
        if self.reused_table and isinstance(current_output, Table):
            self.reused_table = current_output  # with any column or comment that has been added since
        self._check_unpublished(publication)
        return self.reused_table

    def refresh_rows(
        self,
        rows: Composable,
        ended: Mapping[str, str],
        row_filter: Composable | None = None,
        highest_id: int = 0,
    ) -> None:
        """Make the table equal to `rows`, a relation with the same columns, writing only the differences.

        A row t that is absent from `rows` and satisfies `row_filter` is deleted. If it is in use, it is set to
        the SQL values in `ended` instead.
        """
        self.check_unchanged()
        columns = join_with_commas(map(Identifier, self.types))
        old, new = (join_with_commas(Identifier(row, name) for name in self.types) for row in "ts")
        query = load_statement(
            "write.refresh_rows",
            table=self.sql,
            rows=rows,
            columns=columns,
            old=old,
            new=new,
            key=join_with_commas(Identifier("s", name) for name in self.key),
            same_key=join_with_and(compose_sql(t"t.{name:i} = s.{name:i}") for name in self.key),
            row_filter=row_filter or SQL("true"),
            in_use=self.in_use,
            ended_columns=join_with_commas(map(Identifier, ended)),
            ended=join_with_commas(map(SQL, ended.values())),
        )
        with self.translate_dependency_errors():
            self._session.execute_batch(
                *self.build_setup_statements(), query, *self.build_final_statements(highest_id)
            )

    def build_setup_statements(self) -> list[Composable]:
        """Build the statements that set the columns and privileges. A new table gets its indexes afterward."""
        restriction = self._plan_restriction()
        for warning in restriction.warnings:
            log.warning(warning)
        return [*self._build_schema_statements(with_primary_key=False), *restriction.statements]

    def build_final_statements(self, highest_id: int = 0) -> list[Composable]:
        """Build the statements that add the primary key and spatial indexes, and store the metadata."""
        statements: list[Composable] = (
            [] if self.reused_table else [compose_sql(t"ALTER TABLE {self.sql} ADD {self._primary_key}")]
        )
        statements += [
            compose_sql(t"CREATE INDEX ON {self.sql} USING gist ({name:i})")
            for name in self._missing_columns
            if name not in self.key and _normalize_type(self.types[name]).partition("(")[0] in SPATIAL_TYPES
        ]
        comment = self.reused_table.comment if self.reused_table else None
        new_comment = replace(self.metadata, highest_id=highest_id).merge_into_comment(comment)
        if new_comment != comment and (not self.reused_table or self.reused_table.owned):
            statements.append(compose_sql(t"COMMENT ON TABLE {self.sql} IS {new_comment:l}"))
        return statements

    @contextmanager
    def translate_dependency_errors(self) -> Iterator[None]:
        """Raise InputError if a dependent object prevents the setup statements from dropping a table or column."""
        try:
            yield
        except psycopg.errors.DependentObjectsStillExist as error:
            cause = str(error.diag.message_detail).splitlines()[0]
            raise InputError(
                f"{self} has other columns and cannot be replaced ({cause}); write somewhere else."
            ) from error

    def _build_schema_statements(self, *, with_primary_key: bool) -> list[Composable]:
        """Build the DDL that alters, recreates or creates the table."""
        # NOT NULL from the start, or adding the primary key would scan the table once more.
        added: list[Composable] = [
            SQL("{} {}").format(
                Identifier(name), SQL(self.types[name] + (" NOT NULL" if name in self.key else ""))
            )
            for name in self._missing_columns
        ]
        if self.reused_table:
            changes = [compose_sql(t"DROP COLUMN {name:i}") for name in self._obsolete_columns]
            changes += [compose_sql(t"ADD COLUMN {column}") for column in added]
            return [compose_sql(t"ALTER TABLE {self.sql} {join_with_commas(changes)}")] if changes else []
        if with_primary_key:
            added.append(self._primary_key)
        create = compose_sql(t"CREATE TABLE {self.sql} ({join_with_commas(added)})")
        return [compose_sql(t"DROP TABLE {self.sql}"), create] if self.existing else [create]

    @property
    def _primary_key(self) -> Composable:
        return compose_sql(t"PRIMARY KEY ({join_with_commas(map(Identifier, self.key))})")


def _has_type(column: TableColumn | None, sql_type: str) -> bool:
    return column is not None and _normalize_type(column.declared) == _normalize_type(sql_type)


def _normalize_type(sql_type: str) -> str:
    """Return `sql_type` without its collation or its schema, whose presence depends on the search path."""
    return sql_type.partition(" COLLATE ")[0].rpartition(".")[2]

"""A result table as a database table, which is refreshed in place and keeps its ids from run to run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import shapely
from psycopg.sql import SQL, Composable, Identifier, Literal

from dbscan_db.engine import ids
from dbscan_db.engine.result_table import ResultTable, SourceColumn
from dbscan_db.errors import InputError
from dbscan_db.postgis.catalog import describe_table
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.metadata import parse_metadata
from dbscan_db.postgis.names import resolve_column_name
from dbscan_db.postgis.packed import encode_array
from dbscan_db.postgis.read.relation import Relation
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.read.snapshot import open_snapshot
from dbscan_db.postgis.statements import compose_sql, join_with_commas
from dbscan_db.postgis.write.cluster_chunks import get_geometry_column_types
from dbscan_db.postgis.write.copy_in import InMemoryLabels
from dbscan_db.postgis.write.id_matching import measure_outline_overlaps
from dbscan_db.postgis.write.keyed_table import KeyedTable
from dbscan_db.postgis.write.locks import WRITE_SETTINGS
from dbscan_db.postgis.write.output import OutputLocks
from dbscan_db.postgis.write.summary import define_aggregate_columns, stage_aggregates
from dbscan_db.progress import track_step
from dbscan_db.sources.base import Source
from dbscan_db.sources.table import TableSource

_SQL_TYPES = {"i": "bigint", "f": "double precision", "U": "text", "M": "date"}
"""The SQL type for each kind of NumPy dtype."""
_ADDED_COLUMN_PREFIX = "hotspot_"


class TableTarget:
    """The `into` table of a run on the table `source`. It is locked from construction until `session` ends."""

    def __init__(
        self, session: Session, source: ResolvedTable, schema: ResultTable, locks: OutputLocks | None = None
    ) -> None:
        """Lock the table, and raise InputError unless it may take rows with the columns of `schema`.

        A `SourceColumn` of `schema` must be one of the `group_by` columns. A job passes its own `locks`.
        """
        assert source.space.crs
        self.session, self.source = session, source
        self.locks = locks or OutputLocks(session, source)
        self.table = table = KeyedTable(self.locks, source.request.output.into)
        self.on_publish: Callable[[int], None] | None = None
        """Runs in the transaction that publishes the rows, with the highest id ever issued."""
        types = get_geometry_column_types(session, source.space.crs, table.existing)
        for name, values in schema.columns.items():
            if isinstance(values, SourceColumn):
                column = source.table.columns[str(values.name)]
                types[name] = column.declared + column.collation
            else:
                types[name] = _SQL_TYPES[values.dtype.kind]
        self._stored_names = names = self._choose_column_names(schema, types)
        """The name in the table of each column of `schema` that it takes."""
        self._aggregates = define_aggregate_columns(source, [*types, *names.values()], str(table))
        table.acquire_table(
            schema.kind,
            schema.key,
            {stored_name: types[name] for name, stored_name in names.items()}
            | {name: column.type for name, column in self._aggregates.items()},
            addable=[*(names[name] for name in schema.added_columns if name in names), *self._aggregates],
        )

    def _choose_column_names(self, schema: ResultTable, types: Mapping[str, str]) -> dict[str, str]:
        """Map the columns of `schema` to their names in the table, where no existing column changes its meaning.

        An added column is prefixed if a user-defined column or a group column has its name. It is omitted if this
        role cannot add it.
        """
        table = self.table
        names = {name: name for name in schema.column_names}
        metadata = parse_metadata(table.existing.comment) if table.existing else None
        if metadata and metadata.columns:
            group_by = metadata.options.get("group_by", ())
            groups = [
                resolve_column_name(name, self.source.table.columns)
                for name in ([group_by] if isinstance(group_by, str) else group_by)
            ]
            for name, column in schema.columns.items():
                if (
                    isinstance(column, SourceColumn)
                    and name not in metadata.columns
                    and column.name in set(groups).intersection(schema.added_columns, metadata.columns)
                ):
                    names[name] = str(column.name)
        for name in schema.added_columns:
            reserved = [stored_name for other, stored_name in names.items() if other != name]
            names[name] = table.choose_column_name(name, types[name], _ADDED_COLUMN_PREFIX, reserved)
            if not table.check_addable(names[name], types[name]):
                del names[name]
        return names

    def add_input(self, option: str, name: Any) -> None:
        """Register the table `name` as a second input, whose privileges also restrict a new output."""
        table = describe_table(self.session, name)
        if str(table) == str(self.table):
            raise InputError(f"{table} is the `{option}`, so it cannot be the output; name a new table.")
        self.table.source_tables.append(table)

    @contextmanager
    def open_source(self, purpose: str) -> Iterator[TableSource]:
        """Yield the source's rows from a snapshot that is newer than the lock."""
        with open_snapshot(self.session, self.source) as snapshot:
            yield TableSource(snapshot, purpose)

    def publish_rows(self, source: Source, rows: ResultTable) -> None:
        """Make the table equal to `rows` and commit, unless this is a dry run. `source` is from `open_source`."""
        assert isinstance(source, TableSource)
        session, table, names = self.session, self.table, self._stored_names
        if self.locks.options.dry_run:
            return
        with track_step(f"Writing {len(rows):,} rows"), source.snapshot.allow_writes():
            staged = self._stage_rows(source.snapshot, rows)
            highest_id = self._assign_stable_ids(staged, rows)
            options = table.metadata.options
            added = {name: value for name, value in rows.attrs["options"].items() if name not in options}
            table.metadata = replace(table.metadata, options=options | added)
            session.commit(then=[*WRITE_SETTINGS, *table.build_locks()])
            retired = {
                names[name]: Literal(value).as_string()
                for name, value in rows.retired_values.items()
                if name in names
            }
            table.refresh_rows(
                staged, retired | dict.fromkeys(self._aggregates, "NULL"), highest_id=highest_id
            )
            if self.on_publish:
                self.on_publish(highest_id)
            session.commit()

    def _stage_rows(self, snapshot: Relation, rows: ResultTable) -> Identifier:
        """Copy `rows` to a temporary table with the output's columns, and return its name."""
        session, source, types = self.session, self.source, self.table.types
        assert source.space.crs
        aliases = dict(zip((column.name for column in source.groups), source.group_names, strict=True))
        uploads: dict[str, tuple[str, np.ndarray]] = {}
        values: list[Composable] = []
        joins: list[Composable] = []
        parameters: list[Any] = []
        for name, stored_name in self._stored_names.items():
            if name in rows.geometries:
                uploads[name] = "bytea", shapely.to_wkb(rows.geometries[name])
                srid = source.space.crs.srid
                values.append(compose_sql(t"{session.postgis}.ST_GeomFromWKB(s.{name:i}, {srid:l})"))
            elif isinstance(column := rows.columns[name], SourceColumn):
                uploads[name], member = ("bigint", column.ids), f"r{len(joins)}"
                members = snapshot.select_by_ids(ids.sort_unique(column.ids), parameters)
                joins.append(compose_sql(t" JOIN {members} {member:i} ON {member:i}.__id = s.{name:i}"))
                values.append(compose_sql(t"{member:i}.{aliases[str(column.name)]}"))
            else:
                uploads[name] = types[stored_name], column
                values.append(Identifier("s", name))
        if self._aggregates:
            uploads["__label"] = "bigint", np.arange(1, len(rows) + 1)
            aggregates = stage_aggregates(snapshot, self._stage_members(rows))
            joins.append(compose_sql(t" LEFT JOIN {aggregates} a ON a.__label = s.__label"))
            values += [compose_sql(t"a.{column.value}") for column in self._aggregates.values()]
        upload_types = {name: sql_type for name, (sql_type, _) in uploads.items()}
        uploaded = session.create_temporary_table("sent", upload_types)
        staged = session.create_temporary_table(rows.kind, types)
        records = zip(*(array.tolist() for _, array in uploads.values()), strict=True)
        session.copy_rows(uploaded, [*upload_types.values()], records)
        member_columns = [*rows.key, *rows.source_column_names]
        session.execute(
            compose_sql(t"ANALYZE {uploaded} ({join_with_commas(map(Identifier, member_columns))})")
        )
        insert = compose_sql(
            t"INSERT INTO {staged} SELECT {join_with_commas(values)} FROM {uploaded} s{SQL('').join(joins)}"
        )
        session.execute_atomically((insert, parameters), read_only=True)
        session.execute(compose_sql(t"ANALYZE {staged} ({join_with_commas(map(Identifier, rows.key))})"))
        return staged

    def _stage_members(self, rows: ResultTable) -> Composable:
        """Return a table of each member's __id, with the position of its row in `rows` as __label."""
        assert rows.members
        member_ids, count = rows.members.ids, len(rows.members.ids)
        labels = ids.Labels(member_ids, rows.members.rows + 1, np.zeros(count, np.int8), np.empty((count, 0)))
        return InMemoryLabels(labels).select_members(self.session, None)

    def _assign_stable_ids(self, staged: Identifier, rows: ResultTable) -> int:
        """Give each staged id that of the stored outlines it overlaps most, and return the highest id ever issued."""
        session, table, id_column, empty = self.session, self.table, rows.key[0], np.empty(0, np.int64)
        metadata = parse_metadata(table.existing.comment) if table.existing else None
        highest_id = max(
            record.highest_id if record and record.holds == rows.kind else 0
            for record in (metadata, table.stored_metadata)
        )
        if table.reused_table:
            query = compose_sql(t"SELECT max({id_column:i}) FROM {table.sql}")
            highest_id = max(highest_id, session.fetch_one(query)[0] or 0)
        names, overlaps = self._stored_names, ids.Overlaps(empty, empty, empty)
        equal_columns = [names[name] for name in (*rows.source_column_names, *rows.key[1:])]
        if (
            table.stored_metadata
            and table.stored_metadata.source == table.metadata.source
            and {*equal_columns, "size", "outline"} <= {*table.present_columns}
        ):
            overlaps = measure_outline_overlaps(session, table.sql, staged, id_column, equal_columns)
        id_count = int(np.asarray(rows.columns[id_column]).max(initial=0))
        assignment = ids.assign_ids(overlaps, id_count, empty, highest_id)
        if (assignment.ids != np.arange(id_count) + 1).any():
            id_columns = [id_column, *(names[name] for name in rows.id_references if name in names)]
            assignments = join_with_commas(
                compose_sql(t"{name:i} = ($1::int8[])[{name:i}]") for name in id_columns
            )
            session.execute(compose_sql(t"UPDATE {staged} SET {assignments}"), [encode_array(assignment.ids)])
        return assignment.highest_id

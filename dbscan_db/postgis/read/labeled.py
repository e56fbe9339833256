"""Reading the labels that are stored in a column or a table."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from psycopg.sql import SQL, Composable, Identifier

from dbscan_db.engine.ids import Labels
from dbscan_db.engine.kernels.jit import IntArray
from dbscan_db.engine.request import get_all_measures
from dbscan_db.errors import InputError
from dbscan_db.postgis.catalog import (
    INTEGER_BYTES,
    Table,
    describe_table,
    get_column_metadata,
    get_own_metadata,
)
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.metadata import PREDICTED_PREFIX, OutputMetadata
from dbscan_db.postgis.names import find_column, format_identifier
from dbscan_db.postgis.packed import PackedField, unpack_fields
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.read.snapshot import Snapshot
from dbscan_db.postgis.statements import compose_sql, join_with_and, join_with_commas, load_statement
from dbscan_db.postgis.write.copy_in import build_key_aliases, get_staging_columns

COLUMN_TYPES = {"labels": "bigint", "roles": "text"} | dict.fromkeys(get_all_measures(), "double precision")


class LabelReader:
    """The base of outputs that may hold labels for the rows of a source."""

    source: ResolvedTable
    names: dict[str, str]
    """Column names by content: labels, and optionally roles and the method's measures."""
    labeled_query: Composable | None
    """Selects the key, __label, __role and measures of each row that has any; None if there can be none."""

    @property
    def has_roles(self) -> bool:
        """Whether the output has a role column."""
        return "roles" in self.names

    @property
    def measures(self) -> list[str]:
        """The names of the measures that the output stores."""
        return [content for content in self.names if content not in ("labels", "roles")]

    @property
    def staging_columns(self) -> dict[str, Identifier]:
        """The column of a staged row that fills each of `names`."""
        return dict(zip(["labels", "roles", *self.measures], get_staging_columns(self.measures), strict=True))

    def read_labels(self, snapshot: Snapshot, ids: IntArray | None = None) -> Labels:
        """Return the stored labels of all rows, or of `ids`. A value that is no valid cluster id is read as -1."""
        fields = {
            **snapshot.id_fields,
            "label": PackedField(load_statement("write.label_number"), "int8"),
            "role": PackedField(load_statement("write.role_number"), "int2"),
        }
        for name in self.measures:
            fields[name] = PackedField(
                compose_sql(t"coalesce({self.staging_columns[name]}, 'NaN')"), "float8"
            )
        if not self.has_roles:
            del fields["role"]
        packed_rows, values = [], list[Any]()
        if self.labeled_query:
            rows = snapshot.add_row_ids(self.labeled_query)
            if ids is not None:
                rows = replace(snapshot, scan=lambda _: rows).select_by_ids(ids, values)
            packed_rows = snapshot.readers.fetch_packed(fields, compose_sql(t"{rows} o"), values)
        columns = unpack_fields(fields, packed_rows)
        ids = snapshot.extract_ids(columns)
        role = columns["role"].astype(np.int8) if self.has_roles else np.zeros(len(ids), np.int8)
        measures = (
            np.array([columns[name] for name in self.measures]).reshape(len(self.measures), len(role)).T
        )
        return Labels(ids, columns["label"], role, measures).select(np.argsort(ids))

    def select_labeled(
        self, table: Identifier, present: Collection[str], key: Sequence[str] = ()
    ) -> Composable:
        """Build `labeled_query` for `table`.

        `present` has the entries of `names` whose columns exist, and `key` the key's column names if they
        differ from the source's.
        """
        columns = {content: Identifier(self.names[content]) for content in present}
        values = join_with_commas(
            compose_sql(t"{columns.get(content, SQL('NULL::' + COLUMN_TYPES[content]))} AS {alias}")
            for content, alias in self.staging_columns.items()
        )
        where = SQL(" OR ").join(compose_sql(t"{column} IS NOT NULL") for column in columns.values())
        return load_statement(
            "write.select_labeled",
            key=build_key_aliases(self.source, key),
            values=values,
            table=table,
            where=where,
        )

    @property
    def key(self) -> Composable:
        """The select list that aliases the key columns as __k0, __k1 and so on."""
        return build_key_aliases(self.source)


KEY_PREFIX = "source_"
"""In a label table, the prefix of a key column whose name collides with a column that dbscan_db writes."""
_LABEL_TABLE_COLUMNS = {"labels": "cluster_id", "roles": "role"}


@dataclass(frozen=True)
class LabelLocation:
    """The table and columns that store the labels of `source`."""

    source: Table
    table: Table
    """The table that holds the labels."""
    names: dict[str, str]
    """Column names by content: labels, and optionally roles."""
    metadata: OutputMetadata | None

    def __str__(self) -> str:
        return (
            str(self.table)
            if self.is_separate_table
            else f"{self.table}.{format_identifier(self.names['labels'])}"
        )

    @property
    def is_separate_table(self) -> bool:
        """Whether the labels are in a table other than the source."""
        return self.table is not self.source

    @property
    def key_columns(self) -> list[str]:
        """The columns that join a table of labels to its source."""
        unique = next((index.columns for index in self.table.indexes if index.is_unique), None)
        return unique or [name for name in self.table.columns if name not in _LABEL_TABLE_COLUMNS.values()]

    @property
    def key(self) -> list[str]:
        """The names of `key_columns` in the source."""
        return [
            name if name in self.source.columns else name.removeprefix(KEY_PREFIX)
            for name in self.key_columns
        ]

    def drop_metadata(self) -> Self:
        """Return a copy without metadata, and without a source's role column, which only metadata identifies."""
        return replace(
            self,
            metadata=None,
            names=self.names if self.is_separate_table else {"labels": self.names["labels"]},
        )

    def reload_location(self, session: Session) -> LabelLocation:
        """Look up this location again, as the current transaction sees it."""
        if self.is_separate_table:
            return find_label_location(session, self.source, None, self.table.name)
        return find_label_location(
            session, describe_table(session, self.source.name), self.names["labels"], None
        )

    def build_key_join(self, source: Composable, labels: Composable) -> Composable:
        """Build the join condition between the table aliases `source` and `labels`."""
        pairs = zip(map(Identifier, self.key), map(Identifier, self.key_columns), strict=True)
        return join_with_and(
            compose_sql(t"{source}.{source_column} = {labels}.{label_column}")
            for source_column, label_column in pairs
        )

    def build_membership_filter(self) -> str:
        """Return a `where` that selects the source's rows that have a role in the label table."""
        same_key = self.build_key_join(self.source.sql, SQL("__labels"))
        return compose_sql(
            t"EXISTS (SELECT FROM {self.table.sql} __labels WHERE {same_key} AND __labels.role IS NOT NULL)"
        ).as_string()


def find_label_location(session: Session, source: Table, column: str | None, into: Any) -> LabelLocation:
    """Locate the labels of `source` in `column` or in the table `into`; by default, in cluster_id.

    Raise `InputError` if they are missing, incomplete or those of another table.
    """
    if column and into is not None:
        raise InputError("`column` and `into` both name the labels; give only one of them.")
    location = (
        _locate_in_column(source, column)
        if into is None
        else _locate_in_table(source, describe_table(session, into))
    )
    metadata = location.metadata
    if metadata and (
        metadata.holds.removeprefix(PREDICTED_PREFIX) != "labels" or metadata.source != str(source)
    ):
        raise InputError(
            f"{location} holds the {metadata.holds} of {metadata.source}; "
            f"name the labels that cluster wrote for {source}."
        )
    if location.is_separate_table and not (
        set(_LABEL_TABLE_COLUMNS.values()) <= set(location.table.columns)
        and set() < set(location.key) <= set(source.columns)
    ):
        raise InputError(
            f"{location} does not hold a key of {source}, cluster_id and role; give the table that cluster `into` wrote."
        )
    if metadata and not metadata.complete:
        raise InputError(f"A run has not finished writing {location}; wait for it, or run cluster again.")
    return location


def _locate_in_table(source: Table, table: Table) -> LabelLocation:
    return LabelLocation(source, table, _LABEL_TABLE_COLUMNS, get_own_metadata(table, None))


def _locate_in_column(source: Table, column: str | None) -> LabelLocation:
    metadata_by_column = get_column_metadata(source)
    name = find_column(column or "cluster_id", source.columns)
    if name is None:
        alternatives = [
            f"`column` {format_identifier(name)}"
            for name, metadata in metadata_by_column.items()
            if metadata.holds == "labels"
        ]
        fix = (
            f"give {' or '.join(alternatives)}"
            if alternatives
            else "run cluster first, or name its `into` table"
        )
        raise InputError(f"{source} has no label column {format_identifier(column or 'cluster_id')}; {fix}.")
    source.get_column("`column`", name, tuple(INTEGER_BYTES), "label")
    metadata, names = metadata_by_column.get(name), {"labels": name}
    role = find_column(metadata.options.get("role_column", ""), metadata_by_column) if metadata else None
    # Another clustering may have taken the role column over since.
    if role and replace(metadata_by_column[role], column=name, holds="labels") == metadata:
        names["roles"] = role
    return LabelLocation(source, source, names, metadata)

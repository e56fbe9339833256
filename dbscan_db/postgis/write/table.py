"""Labels that are written to a table of their own, which `into` names."""

from collections.abc import Sequence

from psycopg.sql import Composable, Identifier

from dbscan_db.engine.request import get_all_measures
from dbscan_db.errors import InputError
from dbscan_db.postgis.catalog import (
    DELETE,
    INSERT,
    UPDATE,
)
from dbscan_db.postgis.connect.executor import BoundQuery
from dbscan_db.postgis.connect.session import Session
from dbscan_db.postgis.read.labeled import COLUMN_TYPES, KEY_PREFIX
from dbscan_db.postgis.read.relation import Relation
from dbscan_db.postgis.read.resolve import ResolvedTable
from dbscan_db.postgis.statements import compose_sql, join_with_commas, load_statement
from dbscan_db.postgis.write.copy_in import ChangeSet, LabelRows
from dbscan_db.postgis.write.keyed_table import KeyedTable
from dbscan_db.postgis.write.locks import WRITE_SETTINGS
from dbscan_db.postgis.write.output import (
    Output,
    PublishHook,
    build_key_join,
    build_trigger_error,
)


class TableOutput(Output):
    """The `into` table, which holds the key, the label, the role and the method's measures."""

    def __init__(
        self, session: Session, source: ResolvedTable, job: str | None, predicted_by: str | None = None
    ) -> None:
        super().__init__(session, source, job, predicted_by)
        self.names = {"labels": "cluster_id", "roles": "role"} | {
            name: name for name in source.request.measures
        }
        conflicting_names = self.names.values()
        key = {
            (KEY_PREFIX if column.name in conflicting_names else "") + column.name: column.declared
            + column.collation
            for column in source.key
        }
        if len(key) < len(source.key):
            raise InputError(
                "`into` needs a name that the key has for a column of its own; choose another `key`."
            )
        self.table = table = KeyedTable(self, self.options.into)
        self.name = str(table)
        types = key | {name: COLUMN_TYPES[holds] for holds, name in self.names.items()}
        table.acquire_table("labels", list(key), types, list(get_all_measures()))
        self.metadata = table.stored_metadata
        self.restore_highest_id(table.existing.comment if table.existing else None)
        if present := [holds for holds, name in self.names.items() if name in table.present_columns]:
            self.set_labeled_query(self.select_labeled(table.sql, present, table.key))

    def list_triggers(self) -> list[str]:
        """Return the triggers that a write to the reused table would fire."""
        reused_table = self.table.reused_table
        return (
            reused_table.list_fired_triggers(INSERT | DELETE | UPDATE, self.names.values())
            if reused_table
            else []
        )

    def publish_changes(
        self,
        snapshot: Relation,
        changes: LabelRows,
        highest_id: int,
        locks: Sequence[Composable],
        hooks: Sequence[PublishHook],
    ) -> None:
        """Create or refresh the table, run `hooks` and commit, in one transaction."""
        session, table = self.session, self.table
        rows = (
            changes.build_change_set(snapshot, self.measures)
            if table.reused_table or changes.fits_one_batch
            else None
        )
        session.commit(then=WRITE_SETTINGS, wait=False)
        table.check_unchanged([*locks, *table.build_locks("ROW EXCLUSIVE")])
        setup_statements, final_statements = (
            table.build_setup_statements(),
            table.build_final_statements(highest_id),
        )
        with table.translate_dependency_errors():
            if table.reused_table:
                self._apply_changes(setup_statements, rows, final_statements)
            elif rows:
                insert = compose_sql(t"INSERT INTO {table.sql} SELECT * FROM {rows.sql} s")
                session.execute_batch(*setup_statements, (insert, rows.values), *final_statements)
            else:
                session.execute_batch(*setup_statements)
                changes.insert_into(snapshot, table.sql, self.measures)
                session.execute_batch(*final_statements)
        for hook in hooks:
            hook(session)
        session.commit(wait=False)

    def _apply_changes(
        self,
        setup_statements: Sequence[BoundQuery],
        rows: ChangeSet | None,
        final_statements: Sequence[BoundQuery],
    ) -> None:
        """Apply `rows` to the existing table, and raise Error if a trigger or rule altered the result."""
        table, names = self.table, self.names.values()
        if not rows:
            if setup_statements or final_statements:
                self.session.execute_batch(*setup_statements, *final_statements)
            return
        parts = {
            "table": table.sql,
            "staged": rows.sql,
            "same_key": build_key_join(table.key),
            "key": join_with_commas(map(Identifier, table.key)),
            "key_names": join_with_commas(self.source.key_names),
            "columns": join_with_commas(map(Identifier, names)),
            "values": join_with_commas(self.staging_columns.values()),
            "excluded": join_with_commas(Identifier("excluded", name) for name in names),
            "in_use": table.in_use,
        }
        first = [*setup_statements, *([] if rows.values else [compose_sql(t"ANALYZE {rows.sql} (__role)")])]
        writes = [
            (load_statement(f"write.{name}", **parts), rows.values)
            for name in ("delete_rows", "clear_labels", "upsert_labels")
        ]
        results = self.session.execute_batch(*first, *writes, *final_statements)[len(first) :][: len(writes)]
        needs_verification = (
            self.list_triggers() or sum(result.rowcount for result in results) != rows.row_count
        )
        if needs_verification and self.session.fetch_one(
            load_statement("write.find_difference", **parts), rows.values
        ):
            raise build_trigger_error(self.name)

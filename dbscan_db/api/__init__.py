"""The public verbs. Each opens a source, computes a result and writes it."""

from typing import Any

from dbscan_db.errors import InputError


def split_arguments(db: Any, *arguments: Any, names: tuple[str, ...] = ("source",)) -> tuple[Any, ...]:
    """Return the database and then the verb's arguments, from either `verb(db, source)` or `verb(source, db=db)`.

    `arguments` are the values of the verb's leading parameters, with None for those that were not given. `names` are
    those that the verb needs besides the database. One value more than that means that the database comes first.
    """
    values = [value for value in arguments if value is not None]
    if len(values) < len(names):
        raise InputError(
            f"An argument is missing; give {' and '.join(names)}, and `db` for a table or query."
        )
    if len(values) == len(names):
        return db, *values
    if db is not None:
        raise InputError("The database is given twice, as the first argument and as `db`; leave one out.")
    return tuple(values)

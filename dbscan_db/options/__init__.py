"""The options of a run. Each is declared once for all interfaces, in sections.py or in its method's module."""

from dbscan_db.options.declaration import (
    Option,
    compile_expression,
    declare_option,
    iter_declared_options,
    validate_options,
)
from dbscan_db.options.sections import RunOptions

__all__ = [
    "Option",
    "RunOptions",
    "compile_expression",
    "declare_option",
    "iter_declared_options",
    "validate_options",
]

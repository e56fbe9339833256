"""File formats. `read` and `write` convert between files and layers, with no database."""

import sys
from types import SimpleNamespace


def block_imports(*packages: str) -> None:
    """Make importing `packages` raise ModuleNotFoundError. Call this only in a process that dbscan_db owns.

    pyarrow and pyogrio import pandas and other optional packages, which takes longer than reading most files.
    """

    def find_spec(name: str, *_: object) -> None:
        if name in packages:
            raise ModuleNotFoundError(name, name=name)

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))

"""Atomic writing of output files, and the temporary directory for drafts."""

import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile, gettempdir

from dbscan_db.errors import InputError

# Files that readers treat as parts of the main file. Stale ones would corrupt it.
_SIDECAR_SUFFIXES = {
    ".shp": (".shx", ".dbf", ".prj", ".cpg", ".qix", ".sbn", ".sbx", ".dbscan"),
    ".gpkg": (".gpkg-wal", ".gpkg-shm", ".gpkg-journal"),
}
_ACL_ATTRIBUTE = "system.posix_acl_access"


@contextmanager
def create_temp_directory() -> Iterator[Path]:
    """Yield a temporary directory. Raise InputError if its disk fills up.

    The free space is checked here because GDAL reports a full disk as invalid data, or not at all.
    """
    try:
        with TemporaryDirectory(prefix="dbscan_db", ignore_cleanup_errors=True) as directory:
            try:
                yield Path(directory)
            except OSError, ValueError, RuntimeError:
                check_disk_space()
                raise
            check_disk_space()
    except (OSError, ValueError, RuntimeError) as error:
        # SQLite rolls back its transaction when the disk is full, which frees the space again.
        if not re.search(
            "No space left|disk is full|quota exceeded|not enough space|cannot rollback", str(error)
        ):
            raise
        raise InputError(
            f"The temporary directory {gettempdir()} is full; free space there, or set TMPDIR to another."
        ) from None


def check_disk_space() -> None:
    """Raise OSError if the temporary directory's disk is full."""
    if shutil.disk_usage(gettempdir()).free < 2**16:
        raise OSError("No space left")


@contextmanager
def write_atomically(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary draft path. On success, move the draft and its sidecar files to `path`.

    As with a shell's `>`, a symbolic link is followed, and a replaced file keeps its permissions.
    """
    main_suffix = path.suffix.lower()
    try:
        check_output_paths([path], overwrite)
        targets = _resolve_targets(path)
        check_output_paths(list(targets.values()), overwrite)
        TemporaryFile(dir=targets[main_suffix].parent).close()  # fail before the work if it is not writable
        with ExitStack() as cleanup:
            staged_paths = {}
            # GDAL misreads some directories' names, and only a rename within one file system is atomic.
            with create_temp_directory() as temp_directory:
                yield temp_directory / f"draft{main_suffix}"
                check_disk_space()
                try:
                    for suffix, target in targets.items():
                        if (draft := temp_directory / f"draft{suffix}").exists() or suffix == main_suffix:
                            staged_paths[suffix] = target.with_name(f".dbscan_db{secrets.token_hex(8)}")
                            cleanup.callback(staged_paths[suffix].unlink, missing_ok=True)
                            _stage_file(
                                draft,
                                staged_paths[suffix],
                                target if target.exists() else targets[main_suffix],
                            )
                except OSError as error:
                    raise _build_write_error(path, error) from None
            check_output_paths(list(targets.values()), overwrite)
            for suffix, target in targets.items():
                if suffix in staged_paths:
                    staged_paths[suffix].replace(target)
                else:
                    target.unlink(missing_ok=True)
    except OSError as error:
        raise _build_write_error(path, error) from None


def _resolve_targets(path: Path) -> dict[str, Path]:
    """Map the suffix of each sidecar, and lastly of `path`, to its file, with symbolic links resolved."""

    def resolve_link(link: Path) -> Path:
        with suppress(FileNotFoundError):
            link.stat()  # raises for a loop, or if fs.protected_symlinks forbids following this link
        return link.resolve() if link.is_symlink() else link

    main_file, targets = resolve_link(path), {}
    for suffix in _SIDECAR_SUFFIXES.get(path.suffix.lower(), ()):
        candidates = (base.with_suffix(s) for base in (path, main_file) for s in (suffix, suffix.upper()))
        targets[suffix] = resolve_link(
            next(filter(os.path.lexists, candidates), main_file.with_suffix(suffix))
        )
    return targets | {path.suffix.lower(): main_file}


def _stage_file(draft: Path, staged: Path, original: Path) -> None:
    """Copy `draft` to the new file `staged`, with the permissions of `original` or else the directory's defaults."""
    is_replacement = original.exists()
    mode = 0o600 if is_replacement else 0o666
    with draft.open("rb") as source, open(staged, "xb", opener=partial(os.open, mode=mode)) as destination:
        shutil.copyfileobj(source, destination)
        if is_replacement and sys.platform != "win32":
            _copy_permissions(original, destination.fileno())


def _copy_permissions(original: Path, descriptor: int) -> None:
    """Copy the owner, group, mode and ACL, as far as this user and the file system allow."""
    status = original.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    if sys.platform == "linux":
        with suppress(OSError):  # an ACL that was inherited from the directory
            os.removexattr(descriptor, _ACL_ATTRIBUTE)
        with suppress(OSError):
            os.setxattr(descriptor, _ACL_ATTRIBUTE, os.getxattr(original, _ACL_ATTRIBUTE))
    mode = status.st_mode & 0o777
    if os.fstat(descriptor).st_gid != status.st_gid:
        mode &= 0o707 | (mode & 0o007) << 3  # another group gets no more access than other users had
    with suppress(OSError):  # FAT and some network file systems have no modes
        os.fchmod(descriptor, mode)


def _build_write_error(path: Path, error: OSError) -> InputError:
    return InputError(
        f"{path} cannot be written ({error.strerror or error}); name a file in a writable directory with free space."
    )


def check_output_paths(paths: list[Path], overwrite: bool) -> None:
    """Raise InputError if one of `paths` exists, unless it is a regular file and `overwrite` is set."""
    for path in paths:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} exists and is not a file; choose another name.")
        if os.path.lexists(path) and not overwrite:
            raise InputError(f"{path} exists; choose another name, or give `overwrite` to replace it.")

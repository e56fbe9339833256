"""The memory budget of a run, and estimates of the memory that rows need."""

from contextlib import suppress
from pathlib import Path

lazy import psutil

from dbscan_db.engine.kernels.jit import ThreadPool
from dbscan_db.engine.neighborhoods import Neighborhood
from dbscan_db.engine.request import Request
from dbscan_db.engine.verifier import CACHE_SLOTS_PER_ROW
from dbscan_db.errors import InputError

BASELINE_BYTES = 256 * 2**20  # the interpreter, its libraries, compiled code and fixed buffers
MIN_LIMIT_BYTES = BASELINE_BYTES + 32 * 2**20
WKB_MEMORY_FACTOR = 5  # bytes in memory for a byte of a shape: it is received, joined and parsed
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The files of a control group's limit and usage, and the memory.stat key of its reclaimable cache.
CGROUP_V1_FILES = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
CGROUP_V2_FILES = "memory.max", "memory.current", "inactive_file"


def get_memory_budget(request: Request) -> int:
    """Return the bytes available for rows. Raise `InputError` if `memory` is below `MIN_LIMIT_BYTES`."""
    limit = request.execution.memory_limit
    if limit is None:  # the rest is left to the server, which is often on this machine
        return max(int(get_available_memory() * 0.7), MIN_LIMIT_BYTES - BASELINE_BYTES)
    if limit < MIN_LIMIT_BYTES:
        raise InputError(
            f"`memory={request.execution.memory!r}` is below the {format_size(MIN_LIMIT_BYTES)} "
            "that any run needs; give at least that."
        )
    return limit - BASELINE_BYTES


def estimate_bytes_per_row(request: Request, neighborhood: Neighborhood, strategy: str = "block") -> int:
    """Return the measured peak memory per row, rounded up, excluding the WKB of shapes."""
    weights = bool(request.density.weight) + bool(request.density.min_area)
    if strategy == "index":
        return 160 + 48 * weights
    extra_columns = weights + bool(request.neighborhood.time) + bool(request.rows.group_by)
    row_bytes = (
        request.method.estimate_bytes_per_row(neighborhood)
        + 32 * extra_columns
        + 8 * CACHE_SLOTS_PER_ROW * neighborhood.has_predicate
    )
    if request.clusters.max_width:
        row_bytes += 150 + 32 * neighborhood.dimensions
    # Each thread runs a trial of its own.
    return (
        row_bytes * (1 + ThreadPool(request.execution.workers).count)
        if request.clusters.accuracy
        else row_bytes
    )


def require_memory(subject: str, required_bytes: int, budget_bytes: int) -> None:
    """Raise `InputError`, naming `subject`, if `required_bytes` exceeds `budget_bytes`."""
    if required_bytes > budget_bytes:
        raise InputError(
            f"{subject} holds all rows in memory and needs about {format_size(BASELINE_BYTES + required_bytes)} for these; "
            "allow that with `memory`, or cluster fewer rows, as with `where`."
        )


def format_size(size: int) -> str:
    """Format `size` bytes as megabytes, rounded up."""
    return f"{-(-size // 2**20)}MB"


def get_available_memory() -> int:
    """Return the free bytes, within the limits of every control group that this process is in."""
    available_bytes = [psutil.virtual_memory().available]
    for directory, limit, used, cache in _list_control_groups():
        with suppress(OSError, ValueError, KeyError):  # no such group, or its limit is "max"
            stat = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
            used_bytes = int((directory / used).read_text()) - int(stat[cache])
            available_bytes.append(int((directory / limit).read_text()) - used_bytes)
    return int(min(available_bytes))


def _list_control_groups() -> list[tuple[Path, str, str, str]]:
    """List this process's control groups and their ancestors, each with its entries of `CGROUP_*_FILES`."""
    groups = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group_name = line.split(":", 2)
            group_path = Path(group_name.lstrip("/"))
            for group in (group_path, *group_path.parents):
                if not controllers:
                    groups.append((_CGROUP_ROOT / group, *CGROUP_V2_FILES))
                elif "memory" in controllers.split(","):
                    groups.append((_CGROUP_ROOT / "memory" / group, *CGROUP_V1_FILES))
    return groups

"""Finds this process's rank, and its share of the CPUs."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from feedline.core.errors import UsageError

#: Each launcher's variables for the rank and the number of ranks. SLURM's second is set only within `srun`.
RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("RANK_ID", "RANK_SIZE"),
)
#: The ranks on this host, from launchers that may already have given each rank CPUs of its own.
BINDING_LAUNCHERS = ("SLURM_STEP_TASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def launched_as() -> tuple[int, int]:
    """The rank and world size from torch.distributed, jax.distributed or the environment, or (0, 1)."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank()), int(distributed.get_world_size())
    if getattr(sys.modules.get("jax.distributed"), "is_initialized", lambda: False)():
        return int(sys.modules["jax"].process_index()), int(sys.modules["jax"].process_count())
    for names in RANK_VARIABLES:
        values = [os.environ.get(name, "").strip() for name in names]
        if not all(values):
            continue
        if not (all(value.isdecimal() for value in values) and int(values[0]) < int(values[1])):
            raise UsageError(f"{names[0]}={values[0]} and {names[1]}={values[1]} are not a rank and a world size")
        if int(values[1]) > 1:  # one task of `srun` may be a launcher of its own
            return int(values[0]), int(values[1])
    return 0, 1


def dataloader_worker() -> tuple[int, int] | None:
    """This process's number among a torch DataLoader's workers, and their count, if each iterates the whole dataset."""
    data: Any = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if hasattr(data, "get_worker_info") else None
    return (worker.id, worker.num_workers) if worker and isinstance(worker.dataset, data.IterableDataset) else None


def default_workers() -> int:
    """The CPUs that affinity and quota allow, shared among the ranks on this host."""
    host = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else host
    quota = _cpu_quota()
    if ranks := _leading_number("LOCAL_WORLD_SIZE"):
        return max(math.ceil(min(allowed, quota)) // ranks, 1)
    ranks = next(filter(None, map(_leading_number, BINDING_LAUNCHERS)), 1)
    return max(min(allowed, math.ceil(min(host, quota)) // ranks), 1)


def _leading_number(variable: str) -> int:
    """SLURM writes "8(x2),4" for eight ranks on each of two hosts and four on another."""
    first = os.environ.get(variable, "").replace("(", ",").partition(",")[0]
    return int(first) if first.isdecimal() else 0


def _cpu_quota() -> float:
    """The tightest quota on this process's cgroup or its ancestors, in CPUs."""
    groups, quotas = [Path("/")], [math.inf]
    with suppress(OSError):
        groups += [Path(line.split(":", 2)[-1]) for line in OWN_CGROUPS.read_text().splitlines()]
    for group in {str(above).lstrip("/") for own in groups for above in (own, *own.parents)}:
        version_1 = [CGROUPS / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([CGROUPS / group / "cpu.max"], version_1):
            with suppress(OSError, ValueError):  # no such controller, or "max"
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)

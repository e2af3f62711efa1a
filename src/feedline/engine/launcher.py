"""Finds this process's rank, and its share of the CPUs."""

import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from feedline.core.cpus import by_affinity
from feedline.core.cpus import quota as _cpu_quota
from feedline.core.errors import UsageError

#: Each launcher's variables for the rank and the number of ranks, innermost first: torchrun may be started by mpirun,
#: and mpirun starts its own daemons with `srun`. SLURM's second variable is set only within `srun`.
RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("RANK_ID", "RANK_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
#: The ranks on this host, from torchrun and DeepSpeed, which share out the CPUs that they themselves were given.
SHARING_LAUNCHERS = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")
#: The same from launchers that share out the whole host, innermost first.
BINDING_LAUNCHERS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")


def launched_as() -> tuple[int, int]:
    """The rank and world size from torch.distributed, jax.distributed or the environment, or (0, 1)."""
    if distributed := _torch_distributed():
        return int(distributed.get_rank()), int(distributed.get_world_size())
    if getattr(sys.modules.get("jax.distributed"), "is_initialized", lambda: False)():
        return int(sys.modules["jax"].process_index()), int(sys.modules["jax"].process_count())
    for names in RANK_VARIABLES:
        values = [os.environ.get(name, "").strip() for name in names]
        if not all(values):
            continue
        if not (all(value.isdecimal() for value in values) and int(values[0]) < int(values[1])):
            raise UsageError(f"{names[0]}={values[0]} and {names[1]}={values[1]} are not a rank and a world size")
        # Images often set a world size of 1 as a default, so only torchrun's own is believed.
        if int(values[1]) > 1 or (names == RANK_VARIABLES[0] and "TORCHELASTIC_RUN_ID" in os.environ):
            return int(values[0]), int(values[1])
    return 0, 1


def group_store(rank: int, world: int) -> Any:
    """The key-value store of torch's process group, if this is its rank `rank` of `world` and there are several."""
    distributed = _torch_distributed()
    if world == 1 or not distributed or _worker_info() or launched_as() != (rank, world):
        return None
    # The fake backend runs one rank alone, and has a store that stores nothing.
    return None if distributed.get_backend() == "fake" else distributed.distributed_c10d._get_default_store()


def dataloader_worker() -> tuple[int, int] | None:
    """This process's number among a torch DataLoader's workers, and their count, if each iterates the whole dataset."""
    worker = _worker_info()
    is_iterating = worker and isinstance(worker.dataset, sys.modules["torch.utils.data"].IterableDataset)
    return (worker.id, worker.num_workers) if is_iterating else None


def dataloader_seed() -> int | None:
    """Within a torch DataLoader's worker: the seed that all of its workers share, which is new in each epoch."""
    return int(worker.seed - worker.id) if (worker := _worker_info()) else None


def process_key() -> tuple[int, int]:
    """Tells this process apart from others that run the same code, in a way that repeats wherever it can."""
    worker, multiprocessing = _worker_info(), sys.modules.get("multiprocessing")
    is_child = multiprocessing is not None and multiprocessing.parent_process() is not None
    rank, world = launched_as()
    return rank, int(worker.seed) if worker else os.getpid() if is_child and world == 1 else 0


def default_workers() -> int:
    """The CPUs that affinity and quota allow, with those of the host shared among its ranks.

    A launcher may already have bound each rank to its share, so the affinity itself is never divided.
    """
    shared, allowed = os.cpu_count() or 1, by_affinity()
    ranks = _first_number(SHARING_LAUNCHERS) or _ranks_of_lightning()
    if ranks and (of_launcher := _cpus_of_parent()) >= allowed:
        shared = of_launcher
    ranks = ranks or _first_number(BINDING_LAUNCHERS) or 1
    return max(min(allowed, math.ceil(min(shared, _cpu_quota())) // ranks), 1)


def _torch_distributed() -> Any:
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def _worker_info() -> Any:
    data: Any = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if hasattr(data, "get_worker_info") else None


def _ranks_of_lightning() -> int:
    """The ranks on this host. Lightning gives only the world size, and a host has at most one rank for each GPU."""
    if "NODE_RANK" not in os.environ or "LOCAL_RANK" not in os.environ:
        return 0
    world, cuda = _leading_number("WORLD_SIZE"), sys.modules.get("torch.cuda")
    return min(world, (cuda and int(cuda.device_count())) or world)


def _cpus_of_parent() -> int:
    with suppress(OSError):
        if mask := re.search(r"^Cpus_allowed:\s*(\S+)", Path(f"/proc/{os.getppid()}/status").read_text(), re.MULTILINE):
            return int(mask[1].replace(",", ""), 16).bit_count()
    return 0


def _first_number(variables: tuple[str, ...]) -> int:
    return next(filter(None, map(_leading_number, variables)), 0)


def _leading_number(variable: str) -> int:
    """SLURM writes "8(x2),4" for eight ranks on each of two hosts and four on another."""
    first = os.environ.get(variable, "").replace("(", ",").partition(",")[0]
    return int(first) if first.isdecimal() else 0

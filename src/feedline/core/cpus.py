"""How many CPUs this process may use, which in a container or a cluster's job is fewer than the host has."""

import math
import os
from contextlib import suppress
from pathlib import Path

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable() -> int:
    return math.ceil(min(by_affinity(), quota()))


def by_affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def quota() -> float:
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

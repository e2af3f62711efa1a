"""Temporary folders that a later process removes if their owner was killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from feedline.storage.local.versions import this_machine


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """An empty folder in the system's temporary one, which is locked for as long as it is in use."""
    # Other machines may share the temporary folder, and not see this one's locks.
    prefix = f"feedline-scratch-{os.getuid()}-{this_machine()}-"
    for other in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        with suppress(OSError), _locked(other):
            shutil.rmtree(other)
    with ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix="feedline-"))
        cleanup.callback(lambda: shutil.rmtree(folder, ignore_errors=True))
        # It gets the name that others look for only once it is locked, and never where folders have no locks.
        with suppress(OSError):
            cleanup.enter_context(_locked(folder))
            folder = folder.rename(folder.with_name(prefix + folder.name.removeprefix("feedline-")))
        yield folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)

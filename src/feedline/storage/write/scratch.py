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
        while True:  # another process may remove it before it is locked
            folder = Path(tempfile.mkdtemp(prefix=prefix))
            try:
                cleanup.enter_context(_locked(folder))
            except BlockingIOError:
                continue
            except OSError:  # where folders have no locks, nobody removes another's
                pass
            if folder.exists():
                break
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)

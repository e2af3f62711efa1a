"""Compiles kernels in child processes, since Numba compiles one at a time. The cache brings them back."""

import atexit
import fcntl
import gc
import hashlib
import io
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

from feedline.core import cpus, kernel_cache
from feedline.core.jit import callback
from feedline.core.kernel_cache import NotCompiled, Variant, this_thread
from feedline.core.kernel_compiler import Kernel
from feedline.core.own_code import OwnCodePickler
from feedline.core.progress import status_line

Result = TypeVar("Result")
Job = Callable[[], object]

#: Set to 0, every kernel is compiled by the process that calls it, when it is called.
SWITCH = "FEEDLINE_COMPILE_IN_BACKGROUND"
_LONGEST_WAIT_AT_EXIT = 30  # seconds
_START = "import sys; sys.path[:] = sys.argv[1:]; from feedline.core.background import serve; serve()"

_lock = threading.Lock()
#: By the file that each locks, all the children that have been started.
_children: dict[Path, subprocess.Popen[bytes]] = {}
_expected: dict[int, Any] = {}


def call_if_compiled(kernel: Callable[..., Result], *arguments: Any) -> Result | None:
    """Its result, or None while a child compiles it. The caller must then get the very same result another way."""
    try:
        return _call_without_compiling(kernel, *arguments)
    except NotCompiled as miss:
        if _is_in_hand(partial(compile_variant, miss.variant), miss.path, has_stand_in=True):
            return None
    return kernel(*arguments)  # no child could compile it, and any error is raised here


def call_if_cached(kernel: Callable[..., Result], *arguments: Any) -> Result | None:
    """As `call_if_compiled`, for a kernel that is not worth compiling."""
    try:
        return _call_without_compiling(kernel, *arguments)
    except NotCompiled:
        return None


def _call_without_compiling(function: Callable[..., Result], *arguments: Any) -> Result:
    """Raises NotCompiled where a kernel is not in the cache."""
    this_thread.refuses = True
    try:
        return function(*arguments)
    finally:
        this_thread.refuses = False


def expect(owner: object, trial: Callable[[Any], object]) -> None:
    """Say that `trial(owner)` calls kernels which are about to be needed, as long as `owner` lives.

    If this process finds itself compiling meanwhile, a child runs the trial to learn which they are, and compiles them.
    """
    key = id(owner)
    _expected[key] = weakref.ref(owner, lambda _: _expected.pop(key, None)), trial


def _start_expected(folder: Path) -> None:
    while _expected:
        with suppress(KeyError, pickle.PicklingError, TypeError, AttributeError):
            _, (reference, trial) = _expected.popitem()
            if (owner := reference()) is not None:
                job = partial(_compile_for, partial(trial, owner))
                digest = hashlib.sha256(_pickled([job])).hexdigest()[:16]
                _is_in_hand(job, folder / f"{trial.__module__}-{digest}-trial.kernel")


kernel_cache.before_compiling.append(_start_expected)


def _is_in_hand(job: Job, result: Path, has_stand_in: bool = False) -> bool:
    """Start a child for it, once, unless another process on the host has one. Returns whether any is at work."""
    if os.environ.get(SWITCH) == "0" or not sys.executable:
        return False
    claim = result.with_name(f"{result.name}.claim")
    with _lock:
        if claim in _children:
            return _children[claim].returncode is None
        try:
            with claim.open("ab") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the child inherits it, and holds it for life
                # Where cores are few, the kernels that the first batch waits for come before one that has a stand-in.
                earlier = [other for other, child in _children.items() if child.returncode is None]
                waits = has_stand_in and len(earlier) + 1 >= cpus.usable()
                jobs: list[Job] = [_hurry, partial(_wait_for, earlier * waits), job, partial(os.unlink, claim)]
                _children[claim] = start_child(jobs, {}, pass_fds=[file.fileno()], stderr=subprocess.DEVNULL)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    threading.Thread(target=_reap, args=[_children[claim]], name="feedline-compiler", daemon=True).start()
    return True


def _reap(child: subprocess.Popen[bytes]) -> None:
    child.wait()
    assert child.stdin
    child.stdin.close()


def _end_children() -> None:
    """Unless the program failed, let them finish. Or a program that is always brief would never get its kernels."""
    children, deadline = list(_children.values()), time.monotonic() + _LONGEST_WAIT_AT_EXIT
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        for child in () if hasattr(sys, "last_value") else children:
            if child.returncode is None:
                with status_line("Feedline is compiling its kernels for the next run..."):
                    child.wait(deadline - time.monotonic())
    for child in children:
        child.kill()
        _reap(child)


def _after_fork() -> None:
    """A copy of their pipes would keep the children from seeing their parent end."""
    global _lock
    _lock = threading.Lock()
    for child in _children.values():
        child.returncode = 0  # it is not this process's to wait for
        _reap(child)
    _children.clear()


atexit.register(_end_children)
os.register_at_fork(after_in_child=_after_fork)


def _pickled(jobs: Sequence[Job]) -> bytes:
    """Refuses the user's classes and functions, since a child would run the user's modules to get them."""
    OwnCodePickler(file := io.BytesIO()).dump(jobs)
    return file.getvalue()


def start_child(jobs: Sequence[Job], variables: Mapping[str, str], **options: Any) -> subprocess.Popen[bytes]:
    """A fresh interpreter that does these jobs in turn. It ends at once when its stdin closes, as with this process."""
    request = pickle.dumps(_pickled(jobs))  # wrapped, so that it is read before its modules are imported
    child = subprocess.Popen(
        [sys.executable, "-c", _START, *map(str, sys.path)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1", SWITCH: "0", **variables},
        start_new_session=True,  # Ctrl-C is for the parent to handle
        **options,
    )
    assert child.stdin
    with suppress(BrokenPipeError):  # its exit code tells
        child.stdin.write(request)
    return child


def serve() -> None:
    """A child's whole life."""

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    request = pickle.load(sys.stdin.buffer)
    threading.Thread(target=end_with_parent, daemon=True).start()
    for job in pickle.loads(request):
        job()
    os._exit(0)  # tidying up would take a core from the parent


def _hurry() -> None:
    """A child that lives for seconds need not collect garbage, nor let Numba import SciPy, which no kernel uses."""
    gc.disable()
    sys.modules.setdefault("scipy", None)  # type: ignore[arg-type]


def _wait_for(claims: Sequence[Path]) -> None:
    for claim in claims:
        with suppress(FileNotFoundError), claim.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)


def compile_variant(variant: Variant) -> None:
    """Into the cache. It runs nothing, so the code may be for another CPU."""
    function = resolve_name(f"{variant.module}:{variant.name}")
    if isinstance(function, Kernel):
        function.compile(variant.signature)
    else:
        callback(function, variant.signature)


def _compile_for(trial: Job) -> None:
    """Run it with every kernel left out that is not compiled, and compile those."""
    missed: list[Variant] = []
    compile_for_arguments = Kernel._compile_for_args

    def note_and_skip(*arguments: Any, **named: Any) -> Any:
        try:
            return compile_for_arguments(*arguments, **named)
        except NotCompiled as miss:
            missed.append(miss.variant)
            return lambda *_, **__: None

    Kernel._compile_for_args = note_and_skip
    with suppress(Exception):  # it may need what a kernel would have given
        _call_without_compiling(trial)
    # The parent compiles them in order. The second is ready when it gets there, and the two then meet in the middle.
    variants = list(dict.fromkeys(missed))
    for variant in variants[1:2] + variants[:1:-1] + variants[:1]:
        compile_variant(variant)

"""Report metrics, progress and outputs from inside a job. Standard library only, and harmless outside a job.

import trainjob

trainjob.log(step=epoch, total=epochs, loss=0.41)
trainjob.output(best_epoch=7)
if trainjob.should_stop():
    with trainjob.checkpoint("last.pt") as path:
        torch.save(state, path)
"""

from __future__ import annotations

import atexit
import contextlib
import json
import math
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

__all__ = ["checkpoint", "checkpoint_dir", "log", "output", "output_dir", "should_stop"]

_PARTIAL = ".trainjob-partial-"  # never copied to an object store
_READY = f"{_PARTIAL}ready-"  # whole, and about to take the name that follows
_ABANDONED_SECONDS = 3600
_POLL_SECONDS = 0.2
_ANSWER_SECONDS = 5  # how long a rank waits for one that may have died


def log(*, step: Any = None, total: Any = None, **metrics: Any) -> None:
    """Report that `step` of `total` steps are done, with any metrics. Each metric's last value is the job's result."""
    report: dict[str, Any] = {"metrics": {name: _number(value) for name, value in metrics.items()}}
    report.update({key: _number(value) for key, value in (("step", step), ("total", total)) if value is not None})
    if any(os.environ.get(name, "0") not in ("", "0", "-1") for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_RANK")):
        report["follower"] = True  # under a launcher all ranks share one pipe, and local rank 0 has the last word
    _print(report)


def output(**values: Any) -> None:
    """Add small JSON values to the task's result."""
    for name, value in values.items():
        _print({"outputs": {name: value}})


def output_dir() -> Path:
    """The folder whose contents the next task gets. Outside a job it is ./output."""
    return _folder("TRAINJOB_OUTPUT_DIR", "output")


def checkpoint_dir() -> Path:
    """The folder that survives restarts and retries. Outside a job it is ./checkpoints."""
    folder = _folder("TRAINJOB_CHECKPOINT_DIR", "checkpoints")
    _finish_replacements(folder)
    return folder


@contextlib.contextmanager
def checkpoint(name: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a path to write a file or a folder to. When the block ends, that becomes `name` in `checkpoint_dir()`.

    It appears whole or not at all. An older one stays if the block raises, is killed or writes nothing.
    """
    root = checkpoint_dir().absolute()
    target = root / name
    if root not in target.parents or ".." in Path(name).parts:
        raise ValueError(f"{str(name)!r} is not inside checkpoint_dir(). Give a name such as 'last.pt'.")
    target.parent.mkdir(parents=True, exist_ok=True)
    _finish_replacements(target.parent)
    _remove_abandoned(target.parent)
    draft = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=target.parent))
    try:
        yield draft / target.name
        for path in draft.rglob("*"):
            _flush(path)
        # Everything, since some libraries add a suffix to the path, or write a second file beside it.
        for path in sorted(draft.iterdir()):
            _replace(path, target.with_name(path.name))
        _flush(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def should_stop() -> bool:
    """Whether the job has been told to stop. From the first call on, SIGTERM no longer ends the program.

    Call it once in each step. On all the ranks of a PyTorch group, it turns True at the same call.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    # A pool ends its workers with SIGTERM, and waits for ever for one that stays.
    if not (multiprocessing and multiprocessing.current_process().daemon):
        _listen()
    return _STOP.ask()


def _folder(variable: str, default: str) -> Path:
    folder = Path(os.environ.get(variable) or default)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _number(value: Any) -> float | None:
    """Tensors and NumPy scalars count as numbers. JSON has no NaN, so that becomes null."""
    try:
        number = value if type(value) is int else float(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _print(report: dict[str, Any]) -> None:
    # One write, so that lines from several processes do not mix.
    sys.stdout.write(json.dumps({"trainjob": 1, "time": round(time.time(), 3), **report}, default=_plain) + "\n")
    sys.stdout.flush()


def _flush(path: Path) -> None:
    """To the disk, so that a machine's crash cannot leave the name without the data."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _replace(new: Path, target: Path) -> None:
    if not target.exists() or not (new.is_dir() or target.is_dir()):
        new.replace(target)
    elif not _exchange(new, target):
        # If a kill comes between the last two renames, `_finish_replacements` does the last.
        ready = target.with_name(_READY + target.name)
        with contextlib.suppress(FileNotFoundError):
            ready.rename(new.with_name(f"{_PARTIAL}stale-{new.name}"))
        new.rename(ready)
        target.rename(new)
        with contextlib.suppress(FileNotFoundError):  # another process has just done it
            ready.rename(target)


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two names in one step, which Linux can do on most local file systems."""
    at_working_folder, rename_exchange = -100, 2
    try:
        import ctypes

        rename = ctypes.CDLL(None).renameat2
    except (ImportError, AttributeError, OSError, TypeError):
        return False
    return bool(rename(at_working_folder, bytes(one), at_working_folder, bytes(other), rename_exchange) == 0)


def _finish_replacements(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):  # noqa: PTH208
            if name.startswith(_READY) and not (folder / name[len(_READY) :]).exists():
                (folder / name).rename(folder / name[len(_READY) :])


def _remove_abandoned(folder: Path) -> None:
    """What killed programs left. A recent draft may be another process's."""
    for draft in folder.glob(f"{_PARTIAL}*"):
        with contextlib.suppress(OSError):
            written_at = max(path.lstat().st_mtime for path in [draft, *draft.rglob("*")])
            if time.time() - written_at > _ABANDONED_SECONDS:
                shutil.rmtree(draft)


class _Listener:
    """A handler for SIGTERM that notes it, and passes it on to the program's own."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous
        self.trainjob_heard = False

    def __call__(self, number: int, frame: Any) -> None:
        self.trainjob_heard = True
        if callable(self.previous):
            self.previous(number, frame)


def _listen() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    # Known by its attribute, since autolog loads a second copy of this file.
    if not hasattr(handler, "trainjob_heard") and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _Listener(handler))


def _stop_listening() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(handler, _Listener) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler.previous or signal.SIG_DFL)


class _StopAgreement:
    """Decides at which call the answer turns True.

    A collective in each step would make the CPU wait for the GPU, and would hang if one rank alone asked. So each rank
    has a thread that watches the group's key-value store. Once any rank is told, every rank holds its count of calls
    still and publishes it. The call after the highest count is one that no rank has made yet, and all stop there.
    """

    def __init__(self, name: str) -> None:
        state = os.environ.get("TRAINJOB_STATE_DIR")
        self._file = f"{state}/stop" if state else ""
        self._name = f"{name}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._lock = threading.RLock()
        self._group: Any = None  # a weak reference, so that the program can destroy its group
        self._groups = 0
        self._is_watching = False
        self._thread: threading.Thread | None = None
        self._closed = threading.Event()
        self._calls = 0
        self._last_call = math.inf

    def ask(self) -> bool:
        with self._lock:
            if self._last_call == math.inf:
                self._follow_group()
                if self.is_told():
                    self._poll_store()
                    if self._last_call == math.inf:  # alone, or cut off from the others
                        self._last_call = 0
            self._calls += 1
            return self._calls >= self._last_call

    def is_told(self) -> bool:
        """Whether this process has been told, whatever the others know."""
        return getattr(signal.getsignal(signal.SIGTERM), "trainjob_heard", False) or self._has_file()

    def close(self) -> None:
        """A thread that is inside PyTorch as Python exits would abort the process."""
        self._closed.set()
        if self._thread:
            self._thread.join(2 * _ANSWER_SECONDS)

    def _has_file(self) -> bool:
        return bool(self._file) and os.access(self._file, os.F_OK)

    def _follow_group(self) -> None:
        group = _process_group()
        if group is None or (self._group and self._group() is group):
            return
        self._group, self._groups, self._calls = weakref.ref(group), self._groups + 1, 0
        self._is_watching = group.size() > 1
        self._poll_store(is_new=True)
        if self._is_watching and not self._thread:
            self._thread = threading.Thread(target=self._watch, name="trainjob-stop", daemon=True)
            self._thread.start()
            atexit.register(self.close)

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self._poll_store()

    def _poll_store(self, *, is_new: bool = False) -> None:
        if not self._is_watching:
            return
        try:
            group = _process_group()
            if group is None or self._group() is not group:
                return
            distributed = sys.modules["torch.distributed"]
            shared = distributed.distributed_c10d._get_default_store()
            store = distributed.PrefixStore(f"{self._name}/{self._groups}", shared)
            if is_new:
                store.add("ranks", 1)
            is_told = self.is_told()
            if self._has_file():
                store.add("job stopped", 1)
            if store.add("told", int(is_told)):
                with self._lock:
                    if self._is_watching:
                        self._agree(store)
        except Exception:  # the group is gone, most often since rank 0 has ended
            self._is_watching = False

    def _agree(self, store: Any) -> None:
        highest = store.compare_set("calls", "", str(self._calls))
        while int(highest) < self._calls:
            highest = store.compare_set("calls", highest.decode(), str(self._calls))
        store.add("answers", 1)
        give_up_at = time.monotonic() + _ANSWER_SECONDS
        while store.add("answers", 0) < store.add("ranks", 0) and time.monotonic() < give_up_at:
            time.sleep(0.01)
        self._last_call = int(store.get("calls")) + 1
        self._is_watching = False
        if self._file and store.add("job stopped", 0):
            Path(self._file).touch()  # a replica that heard it only from another has not succeeded either


def _process_group() -> Any:
    """PyTorch's default group, if the program has made one."""
    return getattr(getattr(sys.modules.get("torch.distributed"), "group", None), "WORLD", None)


def _reset_in_child() -> None:
    """A pool or a data loader ends its workers with SIGTERM, and they have no part in the group."""
    global _STOP
    _stop_listening()
    _STOP = _StopAgreement("child")
    group = _process_group()
    _STOP._group = weakref.ref(group) if group is not None else None


_STOP = _StopAgreement("trainjob")
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)

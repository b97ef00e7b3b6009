"""Lightning's Trainer, under either of its package names: reporting what it logs, and saving on a stop."""

from __future__ import annotations

import contextlib
import functools
import math
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

from .. import trainjob
from .autolog import is_on
from .imports import harmless, log
from .lightning_group import check_group
from .reporter import REPORTER, ReportPace, guarded
from .stopping import STOPPED, checkpoint_folder, is_in_checkpoint_folder, listening

_FITS = "_trainjobs_fit_number"  # an attribute of the Trainer, so that it reaches processes that are spawned


class ReportCallback:
    def __init__(self) -> None:
        self._pace = ReportPace()
        self._reported: dict[str, Any] = {}
        self._total: int | None = None

    @guarded
    def on_train_start(self, trainer: Any, module: Any) -> None:
        total = trainer.estimated_stepping_batches
        if trainer.max_steps == -1:
            total *= max(1, len(trainer.optimizers))  # `global_step` counts each optimizer's steps
        self._total = int(total) if 0 < total < math.inf else None
        REPORTER.progress(trainer.global_step, self._total)

    @guarded
    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        # Reading a value waits for the GPU, so it is done only for a line that will be printed.
        if trainer.is_global_zero and self._pace.is_due():
            self._report(trainer)

    @guarded
    def _report(self, trainer: Any, *_: Any) -> None:
        metrics = trainer.callback_metrics  # on every rank, since an epoch's values may be reduced over them here
        if trainer.sanity_checking or not trainer.is_global_zero:
            return
        # Lightning keeps the last validation's values among the current ones.
        fresh = {name: value for name, value in metrics.items() if self._reported.get(name) is not value}
        self._reported = dict(metrics)
        REPORTER.metrics(fresh, trainer.global_step, total=self._total)

    on_train_epoch_start = on_validation_end = on_test_end = on_train_end = _report

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        if getattr(exception, "code", None) == STOPPED:  # after an error, the other ranks may not be there
            self._report(trainer)


class SaveOnStopCallback:
    def __init__(self, stop: Any, stopped: type[BaseException]) -> None:
        self._stop, self._stopped = stop, stopped
        self._listener = signal.getsignal(signal.SIGTERM)
        self._step = 0
        self._asks_in_validation = self._has_waited = False

    @guarded
    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._step = trainer.global_step
        # Lightning's own handler ends the run unsaved, and starts a collective in the middle of a step.
        with contextlib.suppress(ValueError):  # not the main thread
            signal.signal(signal.SIGTERM, self._listener)

    on_sanity_check_start = on_train_start

    @guarded
    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step == self._step:
            return  # gradients are being accumulated, which no checkpoint holds
        self._step = trainer.global_step
        # Resumed from here, Lightning would leave out the validation and the end of the epoch that come next.
        is_boundary = trainer.is_last_batch or (batch_idx + 1) % (trainer.val_check_batch or math.inf) == 0
        self._has_waited = is_boundary and not self._has_waited
        if not self._has_waited and self._stop.ask():
            self._save_and_end(trainer)

    @guarded
    def on_validation_start(self, trainer: Any, module: Any) -> None:
        batches = 0 if trainer.sanity_checking else sum(trainer.num_val_batches)
        self._asks_in_validation = 0 < batches < math.inf
        if trainer.world_size > 1 and not trainer.sanity_checking:
            # The ranks agree on a step by counting their batches.
            is_even = trainer.strategy.broadcast(batches) == batches and self._asks_in_validation
            self._asks_in_validation = trainer.strategy.reduce_boolean_decision(is_even)

    @guarded
    def on_validation_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._asks_in_validation and self._stop.ask():
            with harmless("marking the validation as unfinished"):
                # As if its first batch had failed, which is what makes Lightning run it again.
                progress = trainer.fit_loop.epoch_loop.val_loop.batch_progress
                progress.increment_started()
                progress.reset_on_run()
            self._save_and_end(trainer)

    @guarded
    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._stop.ask():
            self._save_and_end(trainer)

    def _save_and_end(self, trainer: Any) -> None:
        with harmless("saving on a stop"):
            _save(trainer)
        # What Lightning itself raises, but with a code that does not read as success.
        raise self._stopped(STOPPED)


def _save(trainer: Any) -> None:
    target = _stop_checkpoint(trainer)
    if target is None:
        return
    if trainer.is_global_zero:
        log(f"told to stop, so Lightning saves step {trainer.global_step}")
    # One name for all ranks, since a sharded checkpoint is a folder that each writes to.
    draft = target.with_name(f"{trainjob._PARTIAL}lightning") / target.name
    if trainer.local_rank == 0:
        shutil.rmtree(draft.parent, ignore_errors=True)
    trainer.strategy.barrier()
    trainer.save_checkpoint(str(draft))
    trainer.strategy.checkpoint_io.teardown()  # waits for a plugin that writes in the background
    # Rank 0 first. The other replicas find something left to move only if their disks are their own.
    for is_turn in (trainer.is_global_zero, trainer.local_rank == 0):
        trainer.strategy.barrier()
        if is_turn and draft.exists():
            with contextlib.suppress(FileNotFoundError):
                for path in [draft, *draft.rglob("*")]:
                    trainjob._flush(path)
                trainjob._replace(draft, target)
                log(f"saved {target}")
            shutil.rmtree(draft.parent, ignore_errors=True)
    trainer.strategy.barrier()  # a launcher kills every rank once one has exited


def _own_last_checkpoints(trainer: Any) -> list[Path]:
    """Where the script's own `ModelCheckpoint(save_last=True)` writes."""
    return [
        Path(callback.dirpath) / f"{callback.CHECKPOINT_NAME_LAST}{callback.FILE_EXTENSION}"
        for callback in trainer.checkpoint_callbacks
        if getattr(callback, "save_last", None) and getattr(callback, "dirpath", None)
    ]


def _stop_checkpoint(trainer: Any) -> Path | None:
    folder = checkpoint_folder()
    if folder is None:
        return None
    for path in _own_last_checkpoints(trainer):
        if is_in_checkpoint_folder(path.parent):
            return path
    number = getattr(trainer, _FITS, 1)
    # A script that fits several models must not resume one from another's checkpoint.
    return folder / "last.ckpt" if number == 1 else folder / f"fit-{number}" / "last.ckpt"


def _last_checkpoint(trainer: Any) -> str:
    """What `ckpt_path="last"` means, given that Lightning does not know of the checkpoint that a stop leaves."""
    with harmless("looking for the checkpoint of a stop"):
        saved = _stop_checkpoint(trainer)
        own = [path for last in _own_last_checkpoints(trainer) for path in last.parent.glob(f"{last.stem}*")]
        if saved and saved.parent.is_dir():
            trainjob._finish_replacements(saved.parent)
        if saved and saved.exists() and all(path.stat().st_mtime < saved.stat().st_mtime for path in own):
            return str(saved)
    return "last"


def hook_trainer(module: Any) -> None:
    package = module.__name__.rpartition(".trainer.")[0]
    base = sys.modules[f"{package}.callbacks.callback"].Callback
    stopped = getattr(sys.modules[f"{package}.utilities.exceptions"], "SIGTERMException", SystemExit)
    _hook_run(module.Trainer, base, stopped)
    _hook_fit(module.Trainer)


def _hook_run(trainer_class: Any, base: type, stopped: type[BaseException]) -> None:
    """`_run` is in the process that trains, so the callbacks are never pickled."""
    run = trainer_class._run
    report_class = type("ReportCallback", (ReportCallback, base), {})
    save_class = type("SaveOnStopCallback", (SaveOnStopCallback, base), {})

    @functools.wraps(run)
    def run_with_callbacks(self: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(REPORTER.from_callback())
            added = [report_class()] if is_on() else []
            stop = stack.enter_context(listening("lightning")) if self.state.fn == "fit" else None
            if stop:
                added.append(save_class(stop, stopped))
            self.callbacks = [*self.callbacks, *added]
            try:
                result = run(self, *args, **kwargs)
            finally:
                self.callbacks = [callback for callback in self.callbacks if callback not in added]
                guarded(REPORTER.forget_progress)()
            if stop and stop.is_told():
                raise stopped(STOPPED)  # it came after the last step
            return result

    trainer_class._run = run_with_callbacks


def _hook_fit(trainer_class: Any) -> None:
    fit, fits = trainer_class.fit, 0

    @functools.wraps(fit)
    def fit_or_resume(self: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal fits
        fits += 1
        setattr(self, _FITS, fits)
        with harmless("the check on Lightning's processes"):
            check_group(self)
        if kwargs.get("ckpt_path") == "last":
            kwargs["ckpt_path"] = _last_checkpoint(self)
        if not hasattr(self.strategy.launcher, "_start_method"):
            return fit(self, *args, **kwargs)
        # The processes that this one spawns would die with it, before they had saved.
        with listening("spawning") as stop:
            try:
                return fit(self, *args, **kwargs)
            except Exception as error:
                if stop.is_told():
                    raise SystemExit(STOPPED) from error
                raise

    trainer_class.fit = fit_or_resume

"""Hugging Face's Trainer: reporting what it logs, and saving on a stop."""

from __future__ import annotations

import functools
import sys
from typing import Any

from transformers.trainer_callback import CallbackHandler, TrainerCallback

from .hugging_face_resume import whole_checkpoint
from .imports import log
from .reporter import REPORTER, guarded
from .stopping import STOPPED, checkpoint_folder, is_in_checkpoint_folder, listening, own_handler


class ReportCallback(TrainerCallback):
    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_step_end(args, state, control)

    @guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            REPORTER.progress(state.global_step, state.max_steps)

    @guarded
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if state.is_world_process_zero and logs:
            REPORTER.metrics(logs, state.global_step, at_once="loss" not in logs)

    @guarded
    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        self.on_log(args, state, control, logs=metrics)

    @guarded
    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        REPORTER.forget_progress()


class SaveOnStopCallback(TrainerCallback):
    """Present only while `train` runs."""

    def __init__(self, trainer: Any, stop: Any) -> None:
        self._trainer, self._stop = trainer, stop
        self._is_saving = self._has_saved = False
        self._settings: tuple[str, bool] = ("", False)

    @guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_time():
            self._prepare(args, state)
            control.should_save, control.should_evaluate = True, False

    @guarded
    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # An evaluation may outlast the grace, and has no way to ask for a save.
        if state.global_step and self._is_time():
            self._prepare(args, state)
            self._trainer._save_checkpoint(self._trainer.model_wrapped, None)
            self.on_save(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._is_saving:
            return
        self._is_saving, self._has_saved = False, True
        self._wait_for_all(args, state)
        args.output_dir, args.push_to_hub = self._settings
        if not _handles_sigterm():
            # Returning from `train` would let the script evaluate and publish a half-trained model.
            raise SystemExit(STOPPED)

    def _is_time(self) -> bool:
        return not self._is_saving and not self._has_saved and self._stop.ask()

    def _prepare(self, args: Any, state: Any) -> None:
        self._settings = args.output_dir, args.push_to_hub
        if not is_in_checkpoint_folder(args.output_dir):
            args.output_dir = str(checkpoint_folder() or args.output_dir)  # nothing else outlives the job
        args.push_to_hub = False
        self._is_saving = True
        if state.is_world_process_zero:
            log(f"told to stop, so the Trainer saves step {state.global_step}")

    @guarded
    def _wait_for_all(self, args: Any, state: Any) -> None:
        """A launcher kills every rank once one has exited."""
        REPORTER.flush()
        distributed = sys.modules["torch.distributed"]
        if args.world_size > 1 and distributed.is_initialized():
            distributed.barrier()
        if state.is_world_process_zero:
            log(f"saved {args.output_dir}/checkpoint-{state.global_step}")


def _handles_sigterm() -> bool:
    """A program with a handler of its own has its own way to end. The Trainer's `enable_jit_checkpoint` is not one."""
    handler = own_handler()
    return handler is not None and not str(getattr(handler, "__module__", "")).startswith(("transformers.", "ray."))


def hook_trainer(module: Any) -> None:
    _hook_train(module.Trainer)
    if not REPORTER.is_quiet:
        _hook_reports(module.Trainer)


def _hook_reports(trainer_class: Any) -> None:
    construct, on_log = trainer_class.__init__, CallbackHandler.on_log

    @functools.wraps(construct)
    def construct_with_callback(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        _add_reports(self)

    @functools.wraps(on_log)
    def log_once(*args: Any, **kwargs: Any) -> Any:
        with REPORTER.from_callback():
            return on_log(*args, **kwargs)

    trainer_class.__init__ = construct_with_callback
    CallbackHandler.on_log = log_once


@guarded
def _add_reports(trainer: Any) -> None:
    # A script may pass on another Trainer's callbacks.
    if not any(isinstance(callback, ReportCallback) for callback in trainer.callback_handler.callbacks):
        trainer.add_callback(ReportCallback())


def _hook_train(trainer_class: Any) -> None:
    train = trainer_class.train

    @functools.wraps(train)
    def train_until_stopped(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (whole_checkpoint(args[0], self.args.output_dir), *args[1:])
        elif "resume_from_checkpoint" in kwargs:
            kwargs["resume_from_checkpoint"] = whole_checkpoint(kwargs["resume_from_checkpoint"], self.args.output_dir)
        with listening("transformers") as stop, REPORTER.from_callback():
            callback = SaveOnStopCallback(self, stop)
            self.add_callback(callback)
            try:
                result = train(self, *args, **kwargs)
            finally:
                self.pop_callback(callback)
            if stop.is_told() and not _handles_sigterm():
                raise SystemExit(STOPPED)  # it came after the last step
            return result

    trainer_class.train = train_until_stopped

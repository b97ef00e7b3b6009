"""Reporting what Keras's `fit` and `evaluate` log."""

from __future__ import annotations

import functools
import threading
from typing import Any

from .reporter import REPORTER, ReportPace, guarded


class ReportCallback:
    """A step is a batch, counted from epoch 0, so that a run with `initial_epoch` carries a curve on."""

    params: Any

    def __init__(self) -> None:
        super().__init__()
        self._supports_tf_logs = True  # else Keras 2 waits for the GPU after each batch
        self._lock = threading.Lock()  # Keras 3 calls the hooks of batches from a pool, in any order
        self._pace = ReportPace()
        self._is_fitting = False
        self._epoch = self._batches = self._epoch_batches = self._step = 0

    @guarded
    def on_train_begin(self, logs: Any = None) -> None:
        self._is_fitting = True
        self._epoch_batches = self.params.get("steps") or 0
        REPORTER.callbacks_at_work += 1

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._batches = epoch, 0

    @guarded
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        with self._lock:
            if batch < self._batches:
                return
            self._batches = batch + 1
            is_step_known = self._epoch_batches or not self._epoch
            if is_step_known and self._pace.is_due():
                self._report(self._epoch * self._epoch_batches + self._batches, logs)

    @guarded
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        with self._lock:
            # A generator's length is known only now. Keras 2 may call no hook for batches, and then epochs count.
            self._epoch_batches = self._epoch_batches or self._batches or 1
            self._report((epoch + 1) * self._epoch_batches, logs)

    @guarded
    def on_train_end(self, logs: Any = None) -> None:
        self._is_fitting = False
        REPORTER.callbacks_at_work -= 1
        REPORTER.forget_progress()

    def on_test_begin(self, logs: Any = None) -> None:
        REPORTER.callbacks_at_work += 1

    @guarded
    def on_test_end(self, logs: Any = None) -> None:
        REPORTER.callbacks_at_work -= 1
        if not self._is_fitting:  # else these come with the epoch's, as val_loss and the like
            REPORTER.metrics({f"eval_{name}": value for name, value in (logs or {}).items()}, None)

    def _report(self, step: int, logs: Any) -> None:
        self._step = max(self._step, step)
        total = (self.params.get("epochs") or 0) * self._epoch_batches
        REPORTER.metrics(logs or {}, self._step, total=total)


def hook_callbacks(keras: Any) -> None:
    """Every backend's `fit` and `evaluate` make a `CallbackList`."""
    callback_list = keras.callbacks.CallbackList
    report_class = type("ReportCallback", (ReportCallback, keras.callbacks.Callback), {})
    construct = callback_list.__init__

    @guarded
    def add_callback(callbacks: Any) -> None:
        # Afterwards, since one with a hook for batches would make Keras wait for the GPU in each.
        callback = report_class()
        callback.set_params(getattr(callbacks, "params", None) or {})
        callbacks.callbacks = [*callbacks.callbacks, callback]

    @functools.wraps(construct)
    def construct_with_callback(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        add_callback(self)

    callback_list.__init__ = construct_with_callback

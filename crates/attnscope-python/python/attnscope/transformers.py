"""Importing this registers `attn_implementation="attnscope"`. It also has a `Trainer` callback."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, TrainerCallback

from ._implementation import NAME, attend, make_mask
from ._monitor import Monitor

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)


class CollapseCallback(TrainerCallback):
    """Runs a `Monitor` in a `Trainer`, and logs its metrics through the trainer's own reporting.

    It takes the keywords of `Monitor`. Once training has begun, `monitor` has the alerts and the
    history.
    """

    monitor: Monitor

    def __init__(self, every: int = 20, **keywords: Any) -> None:
        self._keywords = {"every": every, **keywords}
        self._step = ExitStack()
        self._trainer: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        from transformers import Trainer

        # A run that failed may have left its step open.
        self._step.__exit__(RuntimeError, RuntimeError(), None)
        self.monitor = Monitor(others["model"], **self._keywords)
        # A callback is not given its trainer, and nothing else reaches every reporter.
        callers = (caller.frame.f_locals.get("self") for caller in inspect.stack(0))
        self._trainer = next(caller for caller in callers if isinstance(caller, Trainer))

    def on_step_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._step.enter_context(self.monitor.step(state.global_step))

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._step.close()
        if self.monitor.last_step == state.global_step - 1:
            # Logging clears the request to log this step's loss.
            should_log = control.should_log
            self._trainer.log(dict(self.monitor.metrics))
            control.should_log = should_log

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._step.__exit__(RuntimeError, RuntimeError(), None)
        self._trainer = None

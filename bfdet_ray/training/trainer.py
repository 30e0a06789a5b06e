"""Ray's TorchTrainer, without the helper processes that this project has no use for, and with one-line errors."""

from __future__ import annotations

import errno
import os
from typing import Any

import ray.train
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.failure_handling.default import DefaultFailurePolicy

from bfdet_ray.errors import BFDetError, last_line
from bfdet_ray.runtime.cluster import own_signal_handlers

# The workers read their own samples. And their placement group ends with the job anyway, while its cleaner needs Ray's
# dashboard: without one, it holds the end of every training up for 12 seconds.
UNUSED = DatasetsCallback, PlacementGroupCleanerCallback
DISK_FAULTS = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)]


class _FailurePolicy(DefaultFailurePolicy):
    """New workers cannot mend a disk, and `Attempts` could not write its count there."""

    def _is_retryable_error(self, error: Exception) -> bool:
        causes = " ".join(map(str, getattr(error, "worker_failures", {}).values()))
        return not any(fault in causes for fault in DISK_FAULTS) and super()._is_retryable_error(error)


class Trainer(TorchTrainer):
    def run(self, title: str) -> None:
        with own_signal_handlers():
            try:
                self.fit()
            except SystemExit:  # Ray Train answers Ctrl-C by exiting as if all were well.
                raise KeyboardInterrupt from None
            except ray.train.TrainingFailedError as error:
                raise BFDetError(f"{title} failed: {last_line(error)}") from error

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        policy = _FailurePolicy(self.run_config.failure_config)
        return super()._initialize_and_run_controller(**arguments | {"failure_policy": policy})

    def _create_default_callbacks(self) -> list[Any]:
        return [each for each in super()._create_default_callbacks() if not isinstance(each, UNUSED)]

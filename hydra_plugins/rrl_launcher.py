"""The launcher that Hydra's sweepers see under `rrl train -m`. Hydra accepts launchers from this package only."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher


class BatchLauncher(Launcher):
    """Passes a whole batch of jobs to the task function, which returns their scores. No failed job ends the sweep."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.run_batch = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        returns = [JobReturn(status=JobStatus.COMPLETED) for _ in job_overrides]
        for job_return, score in zip(returns, self.run_batch(job_overrides), strict=True):
            job_return.return_value = score
        return returns

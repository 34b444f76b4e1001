"""`BatchSource`, which is all that the loop knows of where its batches come from."""

from typing import Any

from rrl.data import Batch


class BatchSource:
    env_steps: int | None = None  # simulator steps so far, if the source plays any

    def sample(self, rows: int) -> Batch:
        raise NotImplementedError

    def start(self) -> None:
        """Called before a run's first update. It calls `check_stop` often."""

    def before_update(self, step: int) -> None:
        """Called before update number `step`, counted from 1."""

    def after_update(self, step: int) -> None:
        """Called after update number `step`, before any evaluation."""

    def result(self) -> dict[str, Any]:
        """What it adds to result.json."""
        return {}

    def metrics(self) -> dict[str, float]:
        """Figures to log, for the time since the last call."""
        return {}

    def state_dict(self) -> dict[str, Any] | None:
        return None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""

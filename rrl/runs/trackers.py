"""Sends a run's metrics to wandb or TensorBoard. The run folder has them too, so a tracker's failure is not fatal."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rrl.core import first_line, install_line, print_note, require, warn
from rrl.runs.folder import NOT_EVALUATED, final_metrics

WAIT_SECONDS = 30  # for wandb's server, at the start and at the end
SUMMARY = ("status", "error", "steps", "env_steps", "seconds", "score_scale", "best", "dataset", *NOT_EVALUATED)


class Wandb:
    def __init__(self, folder: Path, settings: dict[str, Any], step: int) -> None:
        import wandb

        options: dict[str, Any] = {"name": folder.name, "dir": folder, "config": settings}
        options |= {key: settings["logger"][key] for key in ("entity", "group", "id")}
        options["project"] = settings["logger"]["project"] or os.environ.get("WANDB_PROJECT", "rrl")

        def start(**extra: Any) -> Any:
            """`reinit="create_new"` leaves a caller's own wandb run open. Without `resume`, a sync replaces the run."""
            quiet = wandb.Settings(console="off", quiet=True, init_timeout=WAIT_SECONDS, finish_timeout=WAIT_SECONDS)
            return wandb.init(reinit="create_new", resume="allow", settings=quiet, **options, **extra)

        if wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
            self.run = start()
            return
        try:
            require(wandb.run or wandb.login(prompt=False, verify=False), "nobody is logged in")
            self.run = start()
        except Exception as error:
            warn(f"wandb records offline ({first_line(error)}). Upload it later with `wandb login` and `wandb sync`.")
            self.run = start(mode="offline")
        else:
            print_note(f"wandb: {self.run.url}")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if step >= self.run.step:  # after a kill, the server may already have steps later than the checkpoint
            self.run.log(metrics, step=step, commit=True)

    def close(self, result: dict[str, Any]) -> None:
        self.run.summary.update({key: result.get(key) for key in SUMMARY})
        self.run.finish(exit_code=int(result["status"] != "finished"))


class TensorBoard:
    def __init__(self, folder: Path, settings: dict[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides whatever an earlier process logged after the checkpoint.
        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step and step + 1)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def close(self, result: dict[str, Any]) -> None:
        self.log(result.get("steps", 0), final_metrics(result))
        self.writer.close()


BACKENDS: dict[str, type[Wandb | TensorBoard]] = {"wandb": Wandb, "tensorboard": TensorBoard}


class Tracker:
    """Turns a backend's errors into one warning."""

    def __init__(self, folder: Path, settings: dict[str, Any], step: int) -> None:
        """`step` is the update that the run starts from."""
        self.name, self.warned = settings["logger"]["name"], False
        self.backend = self._try(BACKENDS[self.name], folder, settings, step) if self.name in BACKENDS else None

    def log(self, row: dict[str, Any]) -> None:
        if self.backend:
            self._try(self.backend.log, row["step"], {name: value for name, value in row.items() if name != "step"})

    def close(self, result: dict[str, Any]) -> None:
        if self.backend:
            self._try(self.backend.close, result)

    def _try(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            if not self.warned:
                missing = isinstance(error, ImportError) and self.name == "tensorboard"
                remedy = f" Install it: {install_line(self.name)}" if missing else ""
                warn(f"{self.name} failed ({first_line(error)}). The run goes on, with its local files.{remedy}")
            self.warned = True
            return None

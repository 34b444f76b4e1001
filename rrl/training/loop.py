"""The one training loop: draw a batch, update, log, evaluate, save."""

import platform
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from rrl.algos.common import Learner
from rrl.config import Config
from rrl.core import DivergedError, Interrupted, cause_of
from rrl.data import Batch, Scalars
from rrl.runs import NOT_EVALUATED, MetricsLog, RunFolder
from rrl.runs.code import code_digest
from rrl.runs.curves import draw_curves
from rrl.runs.folder import FOLDER_VERSION, upgraded_weights
from rrl.runtime import ranks
from rrl.runtime.device import restore_rng, rng_state
from rrl.runtime.signals import Signals, StopRequested, check_stop
from rrl.runtime.trace import Traced
from rrl.training import updater
from rrl.training.batch_source import BatchSource
from rrl.training.evaluator import Evaluator
from rrl.training.task import Task

REDRAW_SECONDS = 60


@dataclass
class Progress:
    """The loop's own part of a checkpoint."""

    step: int = 0
    pending: int = 0  # updates since the last logged row
    sums: dict[str, Tensor] = field(default_factory=dict)  # of those updates' metrics, kept on the device
    counts: dict[str, int] = field(default_factory=dict)  # how many of those updates gave each metric
    evaluated_step: int | None = None
    best_step: int | None = None
    best_return: float | None = None
    seconds: float = 0.0
    update_seconds: float = 0.0  # without evaluation and saving
    changed_keys: list[str] = field(default_factory=list)  # those that the user set, for `rrl report`
    first_version: int = (
        FOLDER_VERSION  # of the folder when the run began; a sweep finds its job by that one's defaults
    )
    code: dict[str, str] = field(
        default_factory=dict
    )  # digests. A run that several versions trained has them joined by +
    outcomes: dict[str, Any] = field(default_factory=dict)  # of the last evaluation, by each evaluator's key

    def to_dict(self) -> dict[str, Any]:
        """A checkpoint keeps the outcomes beside the other fields."""
        return {name: value for name, value in vars(self).items() if name != "outcomes"} | self.outcomes

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "Progress":
        own = {name: value for name, value in stored.items() if name in vars(Progress())}
        if "counts" not in own:  # before version 4
            own |= {"counts": dict.fromkeys(own["sums"], own["pending"]), "first_version": 3}
        return Progress(**own, outcomes={key: value for key, value in stored.items() if key not in own and value})


@cache
def _versions() -> dict[str, str]:
    names = ("rrl", "torch", "numpy", "gymnasium", "minari", "mujoco")
    installed = {name: found.version for name in names for found in distributions(name=name)}
    return {"python": platform.python_version(), **installed}


class Loop:
    def __init__(
        self, config: Config, task: Task, learner: Learner, source: BatchSource, evaluators: list[Evaluator]
    ) -> None:
        self.config, self.task, self.learner, self.source, self.evaluators = config, task, learner, source, evaluators
        self.train, self.folder = config.train, RunFolder(str(config.out))
        self.progress, self.signals = Progress(), Signals()
        self.precision = updater.pick_precision(config.train.precision, task.device, updater.bfloat16_is_faster(config))
        self.update: Callable[[Batch], Scalars] = partial(updater.autocast_update, learner, precision=self.precision)
        if config.train.cuda_graph and task.device.type == "cuda":
            self.update = updater.GraphedUpdate(learner, self.precision, task.device)
        elif (
            updater.can_trace(learner, config, task.device) and config.train.slice_steps and not config.algo.needs_world
        ):
            self.update = Traced(self.update)
        ranks.broadcast(learner.state_dict().values())

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.learner.load_state_dict(upgraded_weights(checkpoint["learner"], self.learner.state_dict()))
        self.learner.optimizer.load_state_dict(checkpoint["optimizer"])
        self.progress = progress = Progress.from_dict(checkpoint["progress"])
        self.learner.updates_made = progress.step
        progress.sums = {name: value.to(self.task.device) for name, value in progress.sums.items()}
        if not all(it.is_current(progress.outcomes.get(it.key)) for it in self.evaluators if it.enabled):
            progress.evaluated_step = None
        if state := checkpoint.get("collector"):
            self.source.load_state_dict(state)
        restore_rng(checkpoint["rng"], self.task.device)

    def run(self, track: Callable[[dict[str, Any]], None] = lambda _: None) -> dict[str, Any]:
        """Train up to `train.steps` and return the result. Each logged row also goes to `track`.

        However the run ends, result.json records it.
        """
        for owner, modules in {"rrl": ["rrl"], "plugins": self.config.plugins}.items():
            earlier = self.progress.code.get(owner, "").split("+")
            if (digest := code_digest(modules)) and self.progress.step < self.train.steps:
                self.progress.code[owner] = "+".join(dict.fromkeys(filter(None, [*earlier, digest])))
        if ranks.is_leader():
            self.log, self.track = MetricsLog(self.folder.metrics, self.progress.step), track
        self.drawn_at = time.monotonic()
        self.started_at = self.drawn_at - self.progress.seconds
        self.result: dict[str, Any] = {}
        with self.signals:
            self._save()
            try:
                finished = self._train()
                self._save()
            except KeyboardInterrupt:
                self._close("interrupted")
                raise
            except Exception as error:
                self._close("failed", cause_of(error))
                raise
            self._close("finished" if finished else "interrupted")
        if not finished:
            message = f"Stopped and saved at update {self.progress.step:,}. To go on: rrl resume {self.folder.argument}"
            raise Interrupted(message, self.signals.received)
        return self.result

    def _train(self) -> bool:
        """False if a signal stopped it."""
        progress, steps = self.progress, self.train.steps
        redraw = 0.1 if sys.stderr.isatty() else 10.0  # a log file keeps every redraw
        try:
            # With no smoothing, the estimate is the mean rate, which one slow evaluation does not upset.
            with tqdm(total=steps, initial=progress.step, unit="update", mininterval=redraw, smoothing=0) as self.bar:
                self._report()  # a stop may have come between the last update and its report
                if not progress.step:
                    self.source.start()
                self.bar.unpause()  # the time until now says nothing about the updates
                while progress.step < steps:
                    check_stop(all_ranks=True)
                    self._update()
                    self._report()
                    if progress.step % self.train.checkpoint_every == 0 and progress.step < steps:
                        self._save()
        except (StopRequested, BrokenPipeError):  # Ctrl-C also ends a `| tee`, and the bar then cannot be drawn
            if not self.signals.received:
                raise
            if progress.step < steps:
                self.signals.share()  # the other ranks are waiting for it
            return False
        return True

    def _update(self) -> None:
        progress = self.progress
        self.source.before_update(progress.step + 1)
        began = time.perf_counter()
        batch = updater.to_device(self.source.sample(self.train.batch_size), self.task.device)
        metrics = updater.update_on_ranks(self.learner, self.update, batch)
        if not progress.pending:
            progress.sums, progress.counts = {}, {}
        for name, value in metrics.items():  # an update need not give every metric
            progress.sums[name] = progress.sums[name] + value if name in progress.sums else value.clone()
            progress.counts[name] = progress.counts.get(name, 0) + 1
        progress.pending += 1
        progress.step += 1
        progress.update_seconds += time.perf_counter() - began
        self.source.after_update(progress.step)
        self.bar.update()

    def _report(self) -> None:
        progress, last = self.progress, self.progress.step == self.train.steps
        if not ranks.is_leader():
            progress.pending = 0
            return
        due = (last or progress.step % self.config.eval.every == 0) and progress.step != progress.evaluated_step
        evaluators = [it for it in self.evaluators if it.enabled and due and (progress.step or self.train.init_from)]
        if not evaluators and not (progress.pending and (last or progress.step % self.train.log_every == 0)):
            return
        self._require_finite()
        row: dict[str, Any] = {"step": progress.step}
        row |= {name: float(total) / progress.counts[name] for name, total in progress.sums.items()}
        if evaluators:
            row |= self._evaluate(evaluators)
        row |= self.source.metrics()
        self.log.add(row)
        self.track(row)
        progress.pending, progress.sums = 0, {}
        if evaluators:
            shown = evaluators[-1].progress_bar(progress.outcomes[evaluators[-1].key])
            self.bar.set_postfix({name: f"{value:.5g}" for name, value in shown.items() if value is not None})

    def _evaluate(self, evaluators: Sequence[Evaluator]) -> dict[str, float]:
        progress, policy, row = self.progress, self.learner.policy(), dict[str, float]()
        try:
            progress.outcomes = {it.key: it.evaluate(policy) for it in evaluators}
        except Exception:
            self._save()  # the evaluation failed, but the training so far is good
            raise
        progress.evaluated_step = progress.step
        for evaluator in evaluators:
            row |= evaluator.metrics(outcome := progress.outcomes[evaluator.key])
            score = evaluator.score(outcome)
            if score is not None and (progress.best_return is None or score > progress.best_return):
                progress.best_step, progress.best_return = progress.step, score
                policy.save(self.folder.best)
        return row

    def _require_finite(self) -> None:
        """Runs before every write, so that no file ever holds a broken network."""
        tensors = self.progress.sums | self.learner.state_dict()
        if broken := next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None):
            problem = f"Training diverged: {broken} was NaN or infinite by update {self.progress.step:,}"
            kept = f"The checkpoint of update {self.result.get('steps', 0):,} is kept"
            raise DivergedError(f"{problem}. {kept}. Try a lower learning rate.")

    def _save(self) -> None:
        if not ranks.is_leader():
            return
        self._require_finite()
        task, progress = self.task, self.progress
        progress.seconds = time.monotonic() - self.started_at
        checkpoint = {
            "learner": self.learner.state_dict(),
            "optimizer": self.learner.optimizer.state_dict(),
            "progress": progress.to_dict(),
            "rng": rng_state(task.device),
            "spec": task.spec.to_dict(),
            "scales": asdict(self.learner.scales),
            "dataset_sha256": task.dataset and task.dataset.sha256,
            "collector": self.source.state_dict() if progress.step else None,  # at step 0 the source starts anew
        }
        self.folder.save_checkpoint(checkpoint)
        self.learner.policy().save(self.folder.policy)
        self.result = self._describe()
        self.folder.write_result(self.result)
        if time.monotonic() - self.drawn_at > REDRAW_SECONDS:
            self._draw()

    def _describe(self) -> dict[str, Any]:
        """The content of result.json. An evaluation is in it only if it is that of the current weights."""
        task, progress = self.task, self.progress
        result: dict[str, Any] = {"status": "running", "error": None, "steps": progress.step}
        result |= {"env_steps": self.source.env_steps, **NOT_EVALUATED, **self.source.result()}
        result |= self.learner.result(self.log.rows[-1] if self.log.rows else {})
        for evaluator in self.evaluators:
            if progress.evaluated_step == progress.step and evaluator.key in progress.outcomes:
                result |= evaluator.result(progress.outcomes[evaluator.key])
        earlier = self.folder.read_result() if self.folder.status() else {}
        if earlier.get("evaluations") and earlier["steps"] == progress.step:
            result["evaluations"] = earlier["evaluations"]  # of `rrl eval`, on these same weights
        result |= {"score_scale": task.score_scale and task.score_scale._asdict(), "env_id": self.config.env.id}
        result |= {"best": {"step": progress.best_step, "return_mean": progress.best_return}}
        result |= {"seconds": round(progress.seconds, 3), "update_seconds": round(progress.update_seconds, 3)}
        machine = {"device": str(task.device), "precision": self.precision, "threads": torch.get_num_threads()}
        result |= {
            "changed_keys": progress.changed_keys,
            "first_version": progress.first_version,
            "code": progress.code,
        }
        return result | machine | {"dataset": task.data_summary, "ranks": ranks.count(), "versions": _versions()}

    def _close(self, status: str, error: str | None = None) -> None:
        if ranks.is_leader():
            self.result |= {"status": status, "error": error}
            self.folder.write_result(self.result)
            self._draw()

    def _draw(self) -> None:
        draw_curves(self.folder.curves, self.log.rows, self.task.data_return)
        self.drawn_at = time.monotonic()

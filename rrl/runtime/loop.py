"""The training loop, offline and online: play, update, log, evaluate, save."""

import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from rrl import ranks
from rrl.algos import Learner
from rrl.data.scales import measure_scales
from rrl.errors import DivergedError, Interrupted, cause_of
from rrl.nn.encoder import widen_scales
from rrl.runtime.curves import draw_curves
from rrl.runtime.device import restore_rng, rng_state
from rrl.runtime.heldout import heldout_errors
from rrl.runtime.record import Progress, Task, describe
from rrl.runtime.rollout import EvalConfig, episode_seeds, rollout, summarise
from rrl.runtime.run_folder import MetricsLog, RunFolder
from rrl.runtime.signals import Signals, StopRequested
from rrl.runtime.train_config import TrainConfig
from rrl.runtime.updater import GraphedUpdate, cast_update, delivered, shared_update
from rrl.types import Batch, Scales

REDRAW_SECONDS = 60
WIDEN_EVERY = 100  # updates


class Loop:
    def __init__(
        self,
        new_learner: Callable[[Scales], Learner],
        task: Task,
        train: TrainConfig,
        evaluation: EvalConfig,
        seed: int,
        folder: RunFolder,
    ) -> None:
        self.new_learner, self.task, self.folder = new_learner, task, folder
        self.train, self.evaluation = train, evaluation
        self.seed, self.seeds = seed, episode_seeds(seed, evaluation.episodes)
        self.device = task.device
        self.scales_from_play = not (task.replay or train.init_from)  # nothing else can give the task's units
        self.progress = Progress()
        self.signals = Signals()
        self._start_learner()

    def _start_learner(self) -> None:
        self.learner = self.new_learner(self.task.scales)
        ranks.copy_leaders(self.learner.state_dict().values())
        self.update: Callable[[Batch], dict[str, torch.Tensor]] = (
            GraphedUpdate(self.learner, self.task.precision, self.device)
            if self.train.cuda_graph and self.device.type == "cuda"
            else partial(cast_update, self.learner, precision=self.task.precision)
        )
        if self.task.collector:
            self.task.collector.attach(self.learner.explorer())

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.learner.load_state_dict(checkpoint["learner"])
        self.learner.optimizer.load_state_dict(checkpoint["optimizer"])
        self.progress = Progress(**checkpoint["progress"])
        self.progress.sums = {name: value.to(self.device) for name, value in self.progress.sums.items()}
        if self.task.envs and len(self.progress.returns) != len(self.seeds):
            self.progress.evaluated_step = None  # eval.episodes has changed
        if self.task.collector and self.progress.step:  # before the first update, the warm-up is played again
            self.task.collector.load_state_dict(checkpoint["collector"])
        restore_rng(checkpoint["rng"], self.device)

    def run(self, track: Callable[[dict[str, Any]], None] = lambda _: None) -> dict[str, Any]:
        """Train up to `train.steps` and return the result. However it ends, result.json says so.

        Each logged row also goes to `track`.
        """
        if ranks.leads():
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
            raise Interrupted(
                f"Stopped and saved at update {self.progress.step:,}. To go on: rrl resume {self.folder.argument}",
                self.signals.received,
            )
        return self.result

    def _train(self) -> bool:
        """False if a signal stopped it."""
        progress, steps = self.progress, self.train.steps
        redraw = 0.1 if sys.stderr.isatty() else 10.0  # a log file keeps every redraw
        try:
            with tqdm(total=steps, initial=progress.step, unit="update", mininterval=redraw) as self.bar:
                self._report()  # a stop may have come between the last update and its report
                self._warm_up()
                while progress.step < steps:
                    self.signals.check_all()
                    self._update()
                    self._report()
                    if progress.step % self.train.checkpoint_every == 0 and progress.step < steps:
                        self._save()
        except (StopRequested, BrokenPipeError):  # Ctrl-C also ends a `| tee`, and the bar then cannot be drawn
            if not self.signals.received:
                raise
            if progress.step < steps:
                self.signals.share()  # the other ranks are waiting to hear
            return False
        return True

    def _warm_up(self) -> None:
        task = self.task
        if not task.collector or self.progress.step:
            return
        torch.default_generator.manual_seed(self.seed)
        played = task.collector.warm_up(self.signals.check_all)
        if self.scales_from_play:
            task.scales = ranks.gathered(measure_scales(played, task.spec, may_terminate=True))[0]
            self._start_learner()

    def _update(self) -> None:
        progress, collector = self.progress, self.task.collector
        if collector:
            collector.play_until(collector.config.env_steps_for(progress.step + 1), self.learner.explorer())
            if self.scales_from_play and (progress.step + 1) % WIDEN_EVERY == 0:
                widen_scales(self.learner.modules(), self._batch())
                ranks.copy_leaders(self.learner.state_dict().values())  # a simulator need not repeat itself
        began = time.perf_counter()
        metrics = shared_update(self.update, self._batch())
        if progress.pending:
            torch._foreach_add_(list(progress.sums.values()), [metrics[name] for name in progress.sums])
        else:
            progress.sums = {name: value.clone() for name, value in metrics.items()}
        progress.pending += 1
        progress.step += 1
        progress.update_seconds += time.perf_counter() - began
        self.bar.update()

    def _batch(self) -> Batch:
        return delivered(self.task.sample(self.train.batch_size), self.device)

    def _report(self) -> None:
        progress, last = self.progress, self.progress.step == self.train.steps
        if not ranks.leads():
            progress.pending = 0
            return
        due = last or progress.step % self.evaluation.every == 0
        trained = progress.step or self.train.init_from
        evaluate = (
            due and trained and (self.task.envs or self.task.heldout) and progress.step != progress.evaluated_step
        )
        if not evaluate and not (progress.pending and (last or progress.step % self.train.log_every == 0)):
            return
        self._require_finite()
        row = {"step": progress.step} | {name: float(total) / progress.pending for name, total in progress.sums.items()}
        if evaluate and self.task.heldout:
            progress.heldout = heldout_errors(self.learner, self.task.heldout, self.train.batch_size, self.device)
            row |= progress.heldout
        if evaluate and self.task.envs:
            row |= self._evaluate()
        if self.task.collector:
            row |= self.task.collector.report()
        self.log.add(row)
        self.track(row)
        progress.pending, progress.sums = 0, {}
        if evaluate:
            progress.evaluated_step = progress.step
            shown = (
                {"return": row["return_mean"], "data": self.task.data_return} if self.task.envs else progress.heldout
            )
            self.bar.set_postfix({name: f"{value:.5g}" for name, value in shown.items() if value is not None})

    def _evaluate(self) -> dict[str, float]:
        progress, policy = self.progress, self.learner.policy()
        try:
            with torch.random.fork_rng(devices=[]):  # a simulator that draws from torch must not move training
                progress.returns = rollout(policy, self.task.envs, self.seeds, lambda _: self.signals.check())
        except StopRequested:
            raise
        except Exception:
            self._save()  # the simulator is at fault, and the training so far is good
            raise
        figures = {k: v for k, v in summarise(progress.returns, self.task.score_scale).items() if v is not None}
        if progress.best_return is None or figures["return_mean"] > progress.best_return:
            progress.best_step, progress.best_return = progress.step, figures["return_mean"]
            policy.save(self.folder.best)
        return figures

    def _require_finite(self) -> None:
        """Comes before every write, so that no file ever holds a broken network."""
        tensors = self.progress.sums | self.learner.state_dict()
        broken = next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)
        if broken:
            raise DivergedError(
                f"Training diverged: {broken} was NaN or infinite by update {self.progress.step:,}. The checkpoint "
                f"of update {self.result.get('steps', 0):,} is kept. Try a lower learning rate."
            )

    def _save(self) -> None:
        if not ranks.leads():
            return
        self._require_finite()
        task, progress = self.task, self.progress
        progress.seconds = time.monotonic() - self.started_at
        self.folder.save_checkpoint(
            {
                "learner": self.learner.state_dict(),
                "optimizer": self.learner.optimizer.state_dict(),
                "progress": vars(progress),
                "rng": rng_state(self.device),
                "spec": task.spec.to_dict(),
                "scales": asdict(task.scales),
                "dataset_sha256": task.dataset and task.dataset["sha256"],
                "collector": task.collector.state_dict() if task.collector and progress.step else None,
            }
        )
        self.learner.policy().save(self.folder.policy)
        self.result = describe(task, progress)
        self.folder.write_result(self.result)
        if time.monotonic() - self.drawn_at > REDRAW_SECONDS:
            self._draw()

    def _close(self, status: str, error: str | None = None) -> None:
        if ranks.leads():
            self.result |= {"status": status, "error": error}
            self.folder.write_result(self.result)
            self._draw()

    def _draw(self) -> None:
        draw_curves(self.folder.curves, self.log.rows, self.task.data_return)
        self.drawn_at = time.monotonic()

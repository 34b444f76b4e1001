"""What a clone needs besides batches: the linear part of an incremental head, and a check of the rest."""

import numpy as np
import torch
from torch import Tensor

from rrl.algos.common import Learner
from rrl.data import Batch, Spec
from rrl.data.replay import ReplayBuffer
from rrl.nn import Actor, PureNetwork
from rrl.nn.incremental import IncrementalHead
from rrl.sim.controller import NetworkController
from rrl.sim.gain import STRETCHES, WARM_UP
from rrl.sim.log import Log, spread
from rrl.sim.model import WorldModel
from rrl.sim.plant import Plant
from rrl.sim.simulate import Scenarios, simulate
from rrl.task.roles import Roles
from rrl.training.batch_source import BatchSource
from rrl.training.task import Task
from rrl.training.world_fit import logged
from rrl.world.feedback import Feedback, fit_feedback
from rrl.world.fit import NETWORK_GAIN
from rrl.world.roles import why_no_world
from rrl.world.series import MAX_REGRESSORS, Series, standardized

MOVE_SCALE = 3.0  # an output of 1 from an incremental head's network is this many of the controller's usual moves
FREE_STEPS, HELD_OUT_EVERY = 100, 5  # of a free run; one block in this many tests the network's corrections


def _readings(spec: Spec, log: Log) -> tuple[Tensor, np.ndarray]:
    """The frames `[N, size]`, and which of their numbers are no actuator's position, which only echoes the action."""
    entries = [entry for entry, _ in spec.one_hot_layout] or list(spec.observe or range(log.observations.shape[1]))
    return torch.as_tensor(spec.prepare(log.observations)), ~np.isin(entries, spec.actuator)


def controller_integrates(task: Task) -> bool:
    if not task.dataset or why_no_world(task.spec) or task.spec.state_size > MAX_REGRESSORS:
        return False
    frames, is_reading = _readings(task.spec, log := Log.of(task.dataset, task.spec))
    return fit_feedback(Series.of(log), standardized(frames.cpu().numpy()[:, is_reading]), task.spec.amounts).integrates


@torch.no_grad()
def set_linear_controller(actor: Actor, log: Log) -> None:
    """Fits the linear part of the `actor`'s incremental head."""
    encoder, head, spec = actor.encoder, actor.head, actor.encoder.spec
    assert isinstance(head, IncrementalHead)
    (frames, is_reading), size = _readings(spec, log), spec.actions.size
    readings = ((frames - encoder.frame_mean) / encoder.frame_std).cpu().numpy()
    found: Feedback = fit_feedback(Series.of(log), readings[:, is_reading], spec.amounts)
    weight, resting = np.zeros((2, len(is_reading), 2 * size)), log.actions.double().mean(0).cpu().numpy()
    weight[0, is_reading, :size] = found.level
    weight[1, is_reading, :size] = (
        found.change * (encoder.change_std / encoder.frame_std).cpu().numpy()[is_reading, None]
    )
    # An episode starts from the actuator's position if the policy sees it, and else from the mean action.
    entries = [entry for entry, _ in spec.one_hot_layout] or list(spec.observe or range(len(is_reading)))
    for at, (entry, low, high) in enumerate(zip(spec.actuator, spec.amounts.low, spec.amounts.high, strict=False)):
        if entry in entries and high > low:
            place = entries.index(entry)
            weight[0, place, size + at] = 2 * float(encoder.frame_std[place]) / (high - low)
            resting[at] = 2 * (float(encoder.frame_mean[place]) - low) / (high - low) - 1
    head.weight.copy_(torch.as_tensor(weight).flatten(0, 1))
    head.bias.copy_(torch.as_tensor(np.append(found.bias, resting)))
    head.scale.copy_(torch.as_tensor(MOVE_SCALE * found.move))


@torch.no_grad()
def free_run_error(actor: Actor | PureNetwork, log: Log, starts: Tensor) -> float:
    """The share of the baseline's movement that `actor` gets wrong, on logged readings but its own previous actions.

    A network may predict single steps well by copying the logged actions before them. That does not help it here.
    """
    spec, controller = actor.encoder.spec, NetworkController(actor)
    replayed = tuple(entry for entry in range(log.observations.shape[1]) if entry not in spec.actuator)
    plant, frames = (
        Plant(WorldModel(spec, Roles((), replayed, (), False, False)).to(log.first.device), log),
        spread(starts, STRETCHES),
    )
    played = simulate(plant, controller, Scenarios.in_each_member(plant, frames, controller, WARM_UP), FREE_STEPS)
    around = log.around(frames, 0, FREE_STEPS + 1)
    counted = (log.baseline[around[:, :-1]] & (around.diff() > 0)).cumprod(1)[..., None]
    errors = (
        played.actions[:, -FREE_STEPS:] - log.actions[around[:, 1:]],
        log.actions[around[:, 1:]] - log.actions[frames, None],
    )
    wrong, moved = (float((it.square() * counted).sum()) for it in errors)
    return wrong / max(moved, 1e-30)


class CloneSource(BatchSource):
    """The batches of a learner that clones, and that saves the running `average` of its actor."""

    def __init__(self, replay: ReplayBuffer, learner: Learner, task: Task, check_at: range, last: int) -> None:
        """An incremental head's network is checked after the updates in `check_at`, and after the `last`."""
        self.replay, self.learner, self.log, self.check_at, self.last = replay, learner, logged(task), check_at, last
        self.is_incremental, log = isinstance(learner.actor.head, IncrementalHead), self.log
        is_held_out, is_step = log.blocks % HELD_OUT_EVERY == HELD_OUT_EVERY // 2, (log.first == log.first.roll(-1))
        is_step[-1] = False
        self.test_starts = log.frames[is_held_out & (log.frames > log.first) & (log.frames < log.last)]
        replay.supervised = (log.baseline & ~(is_held_out & self.is_incremental))[is_step].to(replay.device)

    def sample(self, rows: int) -> Batch:
        return self.replay.sample(rows)

    def start(self) -> None:
        for actor in (self.learner.actor, self.learner.average) if self.is_incremental else ():
            assert actor
            if not actor.head.get_buffer("bias").any():  # it may have come from another run
                set_linear_controller(actor, self.log)

    @torch.no_grad()
    def after_update(self, step: int) -> None:
        if self.is_incremental and (step in self.check_at or step == self.last) and (average := self.learner.average):
            errors, scale = [], average.head.get_buffer("scale")
            for factor in (1, 0) if len(self.test_starts) else ():
                scale.copy_(factor * self.learner.actor.head.get_buffer("scale"))
                errors.append(free_run_error(average, self.log, self.test_starts))
            helps = bool(errors) and errors[0] < (1 - NETWORK_GAIN) * errors[1]
            scale.copy_(self.learner.actor.head.get_buffer("scale") * helps)

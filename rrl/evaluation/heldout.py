"""Evaluation by the errors on steps that the run does not train on, for runs with no simulator."""

from collections.abc import Callable
from typing import Any

import torch

from rrl.algos.common import Learner
from rrl.data import Batch, Scalars, Spec
from rrl.data.replay import ReplayBuffer
from rrl.losses import masked_mean
from rrl.nn import deterministic_action
from rrl.policy import Policy
from rrl.training import Evaluator, seeded, to_device

BATCHES = 16


class HeldOutEvaluator(Evaluator):
    key = "heldout"

    def __init__(self, learner: Learner, replay: ReplayBuffer, rows: int, device: torch.device) -> None:
        self.learner, self.replay, self.rows, self.device = learner, replay, rows, device

    @torch.no_grad()
    def evaluate(self, policy: Policy, check_stop: Callable[[], None]) -> dict[str, float]:
        with seeded(self.device, 0):  # the same batches every time
            errors = [self._errors(to_device(self.replay.sample(self.rows), self.device)) for _ in range(BATCHES)]
        names = [name for name in ("td_loss", "action_error") if name in errors[0]]
        return {f"heldout_{name}": float(torch.stack([row[name] for row in errors]).mean()) for name in names}

    def _errors(self, batch: Batch) -> Scalars:
        spec = self.learner.spec
        actions = deterministic_action(spec, self.learner.explorer()(batch)[:, :-1])
        errors = (actions != batch.actions).float() if spec.discrete else (actions - batch.actions).square()
        action_error = masked_mean(errors.reshape(*batch.mask.shape, -1).mean(-1), batch.mask)
        return self.learner.losses(batch)[0] | {"action_error": action_error}

    def metrics(self, outcome: dict[str, float]) -> dict[str, float]:
        return outcome

    @staticmethod
    def summary(result: dict[str, Any], spec: Spec) -> dict[str, str]:
        errors = result["heldout"] or {}
        kind = "share of actions that differ from the log" if spec.discrete else "mean squared, for actions in ±1"
        td_error = {"held-out TD error": f"{errors['heldout_td_loss']:.4g}"} if "heldout_td_loss" in errors else {}
        action_error = errors and f"{errors['heldout_action_error']:.4g} ({kind})"
        return td_error | ({"held-out action error": action_error} if action_error else {})

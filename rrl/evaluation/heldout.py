"""Evaluation by the errors on steps that the run does not train on, for runs with no simulator."""

from typing import Any

import torch
from torch import Tensor

from rrl.algos.common import Learner
from rrl.core import format_names
from rrl.data import Batch, Spec
from rrl.data.replay import ReplayBuffer
from rrl.deploy.policy import Policy
from rrl.losses import masked_mean
from rrl.nn import PureNetwork, best_action, only_allowed
from rrl.runtime import seeded
from rrl.training import Evaluator, to_device

BATCHES = 16


class HeldOutEvaluator(Evaluator):
    key = "heldout"

    def __init__(self, learner: Learner, replay: ReplayBuffer, rows: int, device: torch.device) -> None:
        self.learner, self.replay, self.rows, self.device = learner, replay, rows, device

    @torch.no_grad()
    def evaluate(self, policy: Policy) -> dict[str, Any]:
        spec, network = policy.spec, policy.network().to(self.device)
        with seeded(self.device, 0):  # the same batches every time
            batches = (to_device(self.replay.sample(self.rows), self.device) for _ in range(BATCHES))
            rows = [self.learner.losses(batch)[0] | {"actions": _action_errors(network, batch)} for batch in batches]
        means = {name: torch.stack([row[name] for row in rows]).mean(0) for name in rows[0]}
        found: dict[str, Any] = {"heldout_td_loss": float(means["td_loss"])} if "td_loss" in means else {}
        found["heldout_action_error"] = float(means["actions"].mean())
        if not spec.discrete and not spec.amounts.labels:
            found["heldout_action_rmse"] = (
                means["actions"].cpu().sqrt() * torch.tensor(spec.amounts.move_size)
            ).tolist()
        return found

    def metrics(self, outcome: dict[str, Any]) -> dict[str, float]:
        return {name: value for name, value in outcome.items() if name != "heldout_action_rmse"}

    @staticmethod
    def summary(result: dict[str, Any], spec: Spec) -> dict[str, str]:
        errors = result["heldout"] or {}
        kind = "share of actions that differ from the log" if spec.discrete else "mean squared, for actions in ±1"
        td_error = {"held-out TD error": f"{errors['heldout_td_loss']:.4g}"} if "heldout_td_loss" in errors else {}
        action_error = f"{errors['heldout_action_error']:.4g} ({kind})" if errors else ""
        if sizes := errors.get("heldout_action_rmse"):
            action_error += f"; in your units, {format_names([f'{size:.3g}' for size in sizes])} (root mean square)"
        return td_error | ({"held-out action error": action_error} if action_error else {})


def _action_errors(network: PureNetwork, batch: Batch) -> Tensor:
    """For each entry of the action, the mean squared error, or the share of the choices that differ."""
    spec = network.encoder.spec
    actions = best_action(network, only_allowed(network.head(network.encoder.encode(batch)), batch.allowed)[:, :-1])
    errors = (actions != batch.actions).float() if spec.discrete else (actions - batch.actions).square()
    return torch.stack([masked_mean(it, batch.mask) for it in errors.reshape(*batch.mask.shape, -1).unbind(-1)])

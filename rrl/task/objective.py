"""Computes the reward's formula and the constraints on simulated steps, with gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rrl.task.formulas import BoundFormula, Read, evaluate

CONSTRAINT = "env.constraints."


class Objective:
    """Takes T steps after some earlier ones: `observations` `[B, K + T + 1, D]`, and the `actions` `[B, K + T + 1, A]`
    that led to them, both in the user's units. K must be at least `lookback`."""

    def __init__(self, formulas: Mapping[str, BoundFormula], terms: Sequence[str], ignored: Sequence[str]) -> None:
        """`terms` are the texts of a reward that is a sum, and `ignored` the constraints that cannot be computed."""
        self.reward_formula, self.terms, self.ignored = formulas.get("env.reward"), terms, ignored
        self.constraints = {key.removeprefix(CONSTRAINT): it for key, it in formulas.items() if key != "env.reward"}
        reads = [read for formula in formulas.values() for read in formula.reads]
        self.lookback = -min([0, *(read.shift for read in reads)])
        self.entries = list(dict.fromkeys(it.entry.position for it in reads if it.entry.array == "observation"))

    def rewards(self, observations: Tensor, actions: Tensor, steps: int) -> Tensor:
        """`[B, T]`."""
        assert self.reward_formula
        return _evaluate(self.reward_formula.root, observations, actions, steps).float()

    def reward_terms(self, observations: Tensor, actions: Tensor, steps: int) -> dict[str, Tensor]:
        """Each `[B, T]` term of a reward that is a sum, by its text."""
        if len(self.terms) < 2 or not self.reward_formula:
            return {}
        root = self.reward_formula.root
        signed = zip(self.terms, ("+", *root.operators), root.operands, strict=True)
        return {text: (-1) ** (sign == "-") * _evaluate(it, observations, actions, steps) for text, sign, it in signed}

    def slack(self, observations: Tensor, actions: Tensor, steps: int) -> Tensor:
        """`[B, T, constraints]`: by how much each holds. It is negative where one is broken."""
        found = [actions[:, -steps:, :0]]
        for formula in self.constraints.values():
            left, right = (_evaluate(side, observations, actions, steps) for side in formula.root.operands)
            found.append((left - right if formula.root.operators == (">=",) else right - left)[..., None])
        return torch.cat(found, -1).float()


def _evaluate(root: Any, observations: Tensor, actions: Tensor, steps: int) -> Tensor:
    def read(wanted: Read) -> Tensor:
        array = observations if wanted.entry.array == "observation" else actions[:, 1:]
        return array[:, observations.shape[1] - steps - 1 + wanted.shift :, wanted.entry.position][:, :steps]

    return evaluate(root, read, observations.new_zeros(len(observations), steps), torch)

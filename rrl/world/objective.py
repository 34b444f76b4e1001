"""Computes the reward's formula and the constraints on imagined steps, with gradients."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from rrl.config import EnvConfig
from rrl.core import UserError, collect_warnings
from rrl.data import Spec
from rrl.data.prepare.formulas import step_columns
from rrl.envs.formula_reward import can_compute_while_playing
from rrl.task.formulas import BoundFormula, Read, bind, evaluate

CONSTRAINT = "env.constraints."


def computable_formulas(env: EnvConfig, spec: Spec, known: Collection[int]) -> dict[str, BoundFormula]:
    """The reward and the constraints, of those that read only actions and the observation's `known` entries."""
    columns, found = step_columns(spec.observation_shape, spec.actions.size, spec.table), {}
    for key, formula in env.formulas.items():
        with suppress(UserError), collect_warnings():  # the log's reader has already reported any mistake
            bound = bind(formula, columns)
            entries = [read.entry.position for read in bound.reads if read.entry.array == "observation"]
            if (
                key != "env.baseline"
                and can_compute_while_playing(bound, {"observation"})
                and set(entries) <= set(known)
            ):
                found[key] = bound
    return found


class Objective:
    """Takes H steps after `lookback` earlier ones: `observations` `[B, lookback + H + 1, D]`, and the `actions`
    `[B, lookback + H + 1, A]` that led to them, both in the user's units."""

    def __init__(self, env: EnvConfig, spec: Spec, known: Collection[int]) -> None:
        formulas = computable_formulas(env, spec, known)
        self.reward_formula = formulas.get("env.reward")
        self.constraints = {key.removeprefix(CONSTRAINT): it for key, it in formulas.items() if key != "env.reward"}
        self.terms = env.formulas["env.reward"].terms if self.reward_formula else []
        self.ignored = [key for key in env.formulas if key.startswith(CONSTRAINT) and key not in formulas]
        self.lookback = -min([0, *(read.shift for formula in formulas.values() for read in formula.reads)])

    def rewards(self, observations: Tensor, actions: Tensor, learned: Tensor) -> Tensor:
        """`[B, H]`. `learned` is the world's own estimate, which serves if there is no formula."""
        return self._evaluate(self.reward_formula.root, observations, actions) if self.reward_formula else learned

    def reward_terms(self, observations: Tensor, actions: Tensor) -> dict[str, Tensor]:
        """Each `[B, H]` term of a reward that is a sum, by its text."""
        if len(self.terms) < 2 or not self.reward_formula:
            return {}
        root = self.reward_formula.root
        signed = zip(self.terms, ("+", *root.operators), root.operands, strict=True)
        return {
            text: (-1 if sign == "-" else 1) * self._evaluate(term, observations, actions)
            for text, sign, term in signed
        }

    def margins(self, observations: Tensor, actions: Tensor) -> Tensor:
        """`[B, H, constraints]`: by how much each holds. It is negative where one is broken."""
        found = [observations[:, self.lookback + 1 :, :0]]
        for formula in self.constraints.values():
            left, right = (self._evaluate(side, observations, actions) for side in formula.root.operands)
            found.append((left - right if formula.root.operators == (">=",) else right - left)[..., None])
        return torch.cat(found, -1)

    def _evaluate(self, root: Any, observations: Tensor, actions: Tensor) -> Tensor:
        steps = observations.shape[1] - self.lookback - 1

        def read(wanted: Read) -> Tensor:
            array = observations if wanted.entry.array == "observation" else actions[:, 1:]
            return array[:, self.lookback + wanted.shift :, wanted.entry.position][:, :steps]

        return evaluate(root, read, observations.new_zeros(len(observations), steps), torch)

"""Adam, on torch's fused kernel."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    """It stores its state as `torch.optim.Adam` does. That class asks the current GPU for its stream at every step,
    even in a run on the CPU, and takes a second to import torch's compiler.
    """

    def __init__(self, rates: Iterable[tuple[Iterable[Tensor], float]], weight_decay: float = 0.0) -> None:
        """Groups of parameters, which are on their device already, with their learning rates. Decay is decoupled."""
        self.param_groups: list[dict[str, Any]] = [{"params": list(group), "lr": rate} for group, rate in rates]
        self.parameters: list[Tensor] = [parameter for group in self.param_groups for parameter in group["params"]]
        self.weight_decay, self.state = weight_decay, dict[Tensor, dict[str, Tensor]]()

    def set_learning_rate(self, rate: float) -> None:
        """For all groups. The rate becomes a tensor on the CPU, so that a replayed update sees it change."""
        for group in self.param_groups:
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float64).fill_(rate)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        rule: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
        rule |= {"weight_decay": self.weight_decay, "decoupled_weight_decay": bool(self.weight_decay)}
        for group in self.param_groups:
            moved = [parameter for parameter in group["params"] if parameter.grad is not None]
            for parameter in (parameter for parameter in moved if parameter not in self.state):
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self.state[parameter] = {"step": parameter.new_zeros((), dtype=torch.float32)} | moments
            states = [self.state[parameter] for parameter in moved]
            steps, means, squares = ([state[name] for state in states] for name in ("step", "exp_avg", "exp_avg_sq"))
            rule["has_complex"] = any(parameter.is_complex() for parameter in moved)
            rule["fused"] = not rule["has_complex"]
            adam(moved, [parameter.grad for parameter in moved], means, squares, [], steps, lr=group["lr"], **rule)

    def state_dict(self) -> dict[str, Any]:
        index = {parameter: at for at, parameter in enumerate(self.parameters)}
        groups = [group | {"params": [index[it] for it in group["params"]]} for group in self.param_groups]
        return {"state": {index[parameter]: state for parameter, state in self.state.items()}, "param_groups": groups}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        for group, theirs in zip(self.param_groups, stored["param_groups"], strict=True):
            group["lr"] = theirs["lr"]
        for at, state in stored["state"].items():
            parameter = self.parameters[at]
            if not parameter.shape == state["exp_avg"].shape == state["exp_avg_sq"].shape:  # the kernel does not check
                raise ValueError("the optimiser's state does not fit the network")
            self.state[parameter] = {name: value.to(parameter.device, copy=True) for name, value in state.items()}

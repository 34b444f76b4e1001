"""The one policy that is evaluated, saved and loaded."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rrl.nn.encoder import ModelConfig
from rrl.nn.heads import greedy_action, sample_actions
from rrl.nn.networks import Actor
from rrl.storage import load_tensors, save_tensors
from rrl.types import Carry, Spec

FORMAT, FORMAT_VERSION = "rrl policy", 1


class Policy:
    """A snapshot of an actor that takes and returns the environment's own arrays.

    It runs on the CPU in float64. In float32 a product's rounding depends on the batch size, and a
    chaotic simulator turns that into different returns for different numbers of environments.
    """

    def __init__(self, spec: Spec, model: ModelConfig, weights: Mapping[str, Tensor]) -> None:
        self.spec, self._model = spec, model
        with torch.random.fork_rng(devices=[]):  # the discarded first weights must not move anyone's seed
            self._actor = Actor(spec, model).double().requires_grad_(False)
        self._actor.load_state_dict(weights)

    @classmethod
    def of(cls, actor: Actor) -> "Policy":
        return cls(actor.encoder.spec, actor.encoder.model, actor.state_dict())

    def initial_carry(self, *batch_shape: int) -> Carry:
        """The carry before an episode's first step, for any batch shape or none."""
        if self.spec.discrete:
            action = torch.zeros(batch_shape, dtype=torch.long)
        else:
            action = torch.zeros((*batch_shape, self.spec.actions.size), dtype=torch.float64)
        return {**self._actor.encoder.initial_carry(*batch_shape), "action": action}

    def act(
        self, observation: ArrayLike, carry: Carry, first: ArrayLike | None = None, deterministic: bool = True
    ) -> tuple[np.ndarray, Carry]:
        """The action `[*batch, *action_shape]` for `observation` `[*batch, *observation_shape]`.

        The observation is unmasked and unscaled. `first` `[*batch]` marks the rows that open an episode.
        """
        observation = np.asarray(observation, dtype=np.float64)
        batch_shape = self._batch_shape(observation, carry)
        reset = np.zeros(batch_shape, dtype=bool) if first is None else np.asarray(first, dtype=bool)
        if reset.shape != batch_shape:
            raise ValueError(f"first has shape {reset.shape}, but the batch shape is {batch_shape}.")
        frame = torch.from_numpy(self.spec.visible(observation).copy())
        if not frame.isfinite().all():
            raise ValueError("The observation holds NaN or infinity, which would stay in the carry.")

        time = len(batch_shape)
        features, carry = self._actor.encoder(
            frame.unsqueeze(time), carry["action"].unsqueeze(time), carry, torch.tensor(reset[..., None])
        )
        action = self._choose(self._actor.head(features.squeeze(time)), deterministic)
        return self.spec.actions.decode(action.numpy()), {**carry, "action": action}

    def _choose(self, output: Tensor, deterministic: bool) -> Tensor:
        if self.spec.discrete:
            return output.argmax(-1) if deterministic else torch.distributions.Categorical(logits=output).sample()
        return greedy_action(output) if deterministic else sample_actions(output, 1)[0].squeeze(-2)

    def _batch_shape(self, observation: np.ndarray, carry: Carry) -> tuple[int, ...]:
        """What stands before the frame, once the frame and the carry are known to fit this policy."""
        frame_shape = self.spec.observation_shape
        batch_shape = observation.shape[: observation.ndim - len(frame_shape)]
        if observation.shape != (*batch_shape, *frame_shape):
            raise ValueError(
                f"The observation has shape {observation.shape}, which must end in {frame_shape}: "
                "pass the whole observation, hidden entries included."
            )
        expected = {name: tuple(part.shape) for name, part in self.initial_carry(*batch_shape).items()}
        found = {name: tuple(part.shape) for name, part in carry.items()} if isinstance(carry, dict) else carry
        if not isinstance(found, dict) or found != expected:
            raise ValueError(
                f"The carry is {found}, but observations with batch shape {batch_shape} need {expected}. "
                f"Start from policy.initial_carry({', '.join(map(str, batch_shape))})."
            )
        return batch_shape

    def save(self, path: Path) -> None:
        weights = {name: tensor.float() for name, tensor in self._actor.state_dict().items()}
        content = {"spec": self.spec.to_dict(), "model": asdict(self._model), "weights": weights}
        save_tensors(path, FORMAT, FORMAT_VERSION, content)


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Load a run folder's last policy, or a `policy.pt` or `best.pt` from anywhere."""
    file = Path(path).expanduser()
    stored = load_tensors(file / "policy.pt" if file.is_dir() else file, FORMAT, FORMAT_VERSION)
    return Policy(Spec.from_dict(stored["spec"]), ModelConfig(**stored["model"]), stored["weights"])

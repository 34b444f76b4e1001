"""The policy that is evaluated, saved and loaded, whichever algorithm trained it."""

import copy
import os
from collections.abc import Mapping
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rrl.config import ModelConfig
from rrl.core import load_tensors, save_tensors
from rrl.core.observations import Observation, flatten, map_parts, named_parts
from rrl.data import Carry, Spec
from rrl.nn import Actor, PureNetwork, deterministic_action, greedy_action, sample_actions
from rrl.registry import MEMORIES

FORMAT, FORMAT_VERSION = "rrl policy", 2


class Exploration(NamedTuple):
    sampled: bool = False  # from the Gaussian, or from the softmax of Q
    noise: float = 0.0  # the standard deviation of Gaussian noise added to continuous actions, which lie within ±1
    random_share: float = 0.0  # the probability of a uniformly random action (epsilon)


class Policy:
    """A snapshot of an actor that takes and returns the environment's own arrays.

    It runs on the CPU in float64. In float32 the rounding of a matrix product depends on the batch size,
    and a chaotic simulator turns that into different returns for different numbers of environments.
    """

    def __init__(self, spec: Spec, model: ModelConfig, weights: Mapping[str, Tensor]) -> None:
        self.spec, self._model = spec, model
        with torch.random.fork_rng(devices=[]):  # initialising weights must not advance the caller's generator
            self._actor = Actor(spec, model).double().requires_grad_(False).eval()
        self._actor.load_state_dict(weights)
        self._tensors: list[Tensor] = [*self._actor.parameters(), *self._actor.buffers()]

    @classmethod
    def of(cls, actor: Actor) -> "Policy":
        return cls(actor.encoder.spec, actor.encoder.model, actor.state_dict())

    def copy_weights_from(self, actor: Actor) -> None:
        """Copy `actor`'s current weights and input scales, which is cheaper than a new snapshot."""
        for ours, theirs in zip(self._tensors, chain(actor.parameters(), actor.buffers()), strict=True):
            ours.copy_(theirs.detach())

    def network(self) -> PureNetwork:
        """A trainable float32 copy of the network, which runs under `torch.vmap`. See docs/shapes.md."""
        return PureNetwork(copy.deepcopy(self._actor)).float().requires_grad_().train()

    def initial_carry(self, *batch_shape: int) -> Carry:
        """The carry (the recurrent hidden state) before an episode's first step, for any batch shape or none."""
        action = torch.zeros((*batch_shape, self.spec.actions.size), dtype=torch.float64)
        action = deterministic_action(self.spec, action) if self.spec.discrete else action
        return {**self._actor.encoder.initial_carry(*batch_shape), "action": action}

    def act(
        self, observation: Any, carry: Carry, first: ArrayLike | None = None, deterministic: bool = True
    ) -> tuple[np.ndarray, Carry]:
        """The action `[*batch, *action_shape]` for `observation` `[*batch, *observation_shape]`.

        The observation is unmasked and unscaled. In a dict or tuple, each part has the batch shape in front.
        `first` `[*batch]` marks the rows that start an episode.
        """
        return self.explore(observation, carry, first, Exploration(sampled=not deterministic))

    def explore(
        self, observation: Any, carry: Carry, first: ArrayLike | None, exploration: Exploration
    ) -> tuple[np.ndarray, Carry]:
        """Like `act`, with exploration. The new carry holds the action that was taken, noise included."""
        observation = self._arrays(observation)
        batch_shape = self._batch_shape(observation, carry)
        reset = np.zeros(batch_shape, dtype=bool) if first is None else np.asarray(first, dtype=bool)
        if reset.shape != batch_shape:
            raise ValueError(f"first has shape {reset.shape}, but the batch shape is {batch_shape}.")
        if fault := self.spec.find_invalid(observation):
            raise ValueError(f"The observation holds {fault} that would stay in the carry.")

        time_axis = len(batch_shape)
        frames = map_parts(lambda part: part.unsqueeze(time_axis), self.spec.tensors(observation, torch.float64))
        previous_action = carry["action"].unsqueeze(time_axis)
        features, carry = self._actor.encoder(frames, previous_action, carry, torch.tensor(reset[..., None]))
        action = self._choose(self._actor.head(features.squeeze(time_axis)), exploration)
        return self.spec.actions.decode(action.numpy()), {**carry, "action": action}

    def _choose(self, output: Tensor, exploration: Exploration) -> Tensor:
        sampled, noise, random_share = exploration
        if self.spec.discrete:
            # The Gumbel-max trick: the argmax of the noisy scores is a sample from their softmax.
            choice = output - (-torch.rand_like(output).log()).log() if sampled else output
        else:
            choice = sample_actions(output, 1)[0].squeeze(-2) if sampled else greedy_action(output)
            choice = (choice + noise * torch.randn_like(choice)).clamp(-1, 1) if noise else choice
        if random_share:
            at_random = torch.rand(*choice.shape[:-1], 1) < random_share
            choice = torch.where(at_random, 2 * torch.rand_like(choice) - 1, choice)
        return deterministic_action(self.spec, choice) if self.spec.discrete else choice

    def _arrays(self, observation: Any) -> Observation:
        """The observation in float64: the parts that the agent sees, or a single array."""
        shapes = self.spec.frame_shape
        if not isinstance(shapes, dict):
            if isinstance(observation, Mapping):
                raise ValueError(f"The observation is a dict, but this policy takes an array {shapes}.")
            return np.asarray(observation, dtype=np.float64)
        parts = flatten(observation, leaves=shapes)
        if missing := [name for name in shapes if name not in parts]:
            raise ValueError(f"The observation has no part {missing[0]}. This policy takes {shapes}.")
        return {name: np.asarray(parts[name], dtype=np.float64) for name in shapes}

    def _batch_shape(self, observation: Observation, carry: Carry) -> tuple[int, ...]:
        """The observation's leading dimensions. Raises if the observation or the carry does not fit this policy."""
        batch_shapes = {}
        for name, part in named_parts(observation).items():
            shape = named_parts(self.spec.observation_shape)[name]
            batch_shapes[name] = batch_shape = part.shape[: part.ndim - len(shape)]
            if part.shape != (*batch_shape, *shape):
                problem = f"The observation{name and f' part {name}'} has shape {part.shape}, which must end in {shape}"
                raise ValueError(f"{problem}: pass the whole observation, hidden entries included.")
        if len(set(batch_shapes.values())) > 1:
            raise ValueError(f"The observation's parts have different batch shapes: {batch_shapes}.")
        expected = {name: tuple(part.shape) for name, part in self.initial_carry(*batch_shape).items()}
        found = {name: tuple(part.shape) for name, part in carry.items()} if isinstance(carry, dict) else carry
        if not isinstance(found, dict) or found != expected:
            problem = f"The carry is {found}, but observations with batch shape {batch_shape} need {expected}."
            raise ValueError(f"{problem} Start from policy.initial_carry({', '.join(map(str, batch_shape))}).")
        return batch_shape

    def save(self, path: Path) -> None:
        weights = {name: tensor.float() for name, tensor in self._actor.state_dict().items()}
        content: dict[str, Any] = {"spec": self.spec.to_dict(), "model": asdict(self._model), "weights": weights}
        if plugins := MEMORIES.plugin_of(self._model.name):
            content["plugins"] = plugins  # so that loading can name a missing plugin
        save_tensors(path, FORMAT, FORMAT_VERSION, content)


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Load a run folder's last policy, or a `policy.pt` or `best.pt` from anywhere."""
    file = Path(path).expanduser()
    stored = load_tensors(file / "policy.pt" if file.is_dir() else file, FORMAT, FORMAT_VERSION)
    schema = MEMORIES.get(stored["model"]["name"], stored.get("plugins", ())).config
    # Earlier releases stored mingru's `timescale` with every memory.
    model = {key: value for key, value in stored["model"].items() if (key, value) != ("timescale", None)}
    return Policy(Spec.from_dict(stored["spec"]), schema(**model), stored["weights"])

"""The policy that is evaluated, saved and loaded, whichever algorithm trained it."""

import copy
import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rrl.config import ModelConfig
from rrl.core import as_damaged, format_names, load_tensors, require, save_tensors
from rrl.core.observations import Observation, flatten, named_parts
from rrl.data import Carry, Spec
from rrl.data.table_columns import is_lost
from rrl.deploy.acting import Choice, act, acting_carry
from rrl.deploy.guard import guarded_act
from rrl.deploy.traced import TracedStep
from rrl.nn import Actor, PureNetwork, best_action, only_allowed
from rrl.nn.changes import swap_activations, swapped_activations
from rrl.nn.stored_weights import require_weights_fit
from rrl.registry import ACTORS, MEMORIES

FORMAT, FORMAT_VERSION = "rrl policy", 4
Network = TypeVar("Network", Actor, PureNetwork)


class Exploration(NamedTuple):
    sampled: bool = False  # from the Gaussian, or from the softmax of Q
    noise: float = 0.0  # the standard deviation of Gaussian noise added to continuous actions, which lie within ±1
    random_share: float = 0.0  # the probability of a uniformly random action (epsilon)


class Policy:
    """A snapshot of an actor that takes and returns the environment's own arrays.

    It runs on the CPU in float64. In float32 the rounding of a matrix product depends on the batch size,
    and a chaotic simulator turns that into different returns for different numbers of environments.
    """

    def __init__(
        self, spec: Spec, model: ModelConfig, weights: Mapping[str, Tensor], swaps: dict[str, Any] | Actor | None = None
    ) -> None:
        """`swaps` are the activations that differ from the stock actor's, or a trained actor to find them in."""
        self.spec, self._model = spec, model
        with torch.random.fork_rng(devices=[]):  # initialising weights must not advance the caller's generator
            stock = Actor(spec, model)
        self._swaps = swapped_activations(swaps, stock) if isinstance(swaps, Actor) else swaps or {}
        swap_activations(stock, self._swaps)
        self._actor = _in_precision(stock, torch.float64).requires_grad_(False).eval()
        self._actor.load_state_dict(weights)
        self._tensors: list[Tensor] = [*self._actor.parameters(), *self._actor.buffers()]
        self._carry_shapes = {name: tuple(part.shape) for name, part in self.initial_carry().items()}
        self._plugins = MEMORIES.plugin_of(model.name) + ACTORS.plugin_of(model.actor)
        self._traced = TracedStep()

    @classmethod
    def of(cls, actor: Actor) -> "Policy":
        return cls(actor.encoder.spec, actor.encoder.model, actor.state_dict(), actor)

    @property
    def model(self) -> ModelConfig:
        return self._model

    def aiming_at(self, target_return: float) -> "Policy":
        """For a policy that reads the return to go: the same, with another `model.target_return`."""
        require(
            self._model.target_return is not None, "model.target_return applies to a policy that was trained with it."
        )
        return Policy(
            self.spec, replace(self._model, target_return=target_return), self._actor.state_dict(), self._swaps
        )

    def copy_weights_from(self, actor: Actor) -> None:
        """Copy `actor`'s current weights and input scales, which is cheaper than a new snapshot."""
        for ours, theirs in zip(self._tensors, chain(actor.parameters(), actor.buffers()), strict=True):
            ours.copy_(theirs.detach())

    def network(self) -> PureNetwork:
        """A trainable float32 copy of the network, which runs under `torch.vmap`. See docs/shapes.md."""
        return _in_precision(PureNetwork(copy.deepcopy(self._actor)), torch.float32).requires_grad_().train()

    def initial_carry(self, *batch_shape: int) -> Carry:
        """The carry (the recurrent hidden state) before an episode's first step, for any batch shape or none."""
        return acting_carry(self._actor, *batch_shape)

    def act(
        self,
        observation: Any,
        carry: Carry,
        first: ArrayLike | None = None,
        deterministic: bool = True,
        mask: ArrayLike | None = None,
        reward: ArrayLike | None = None,
    ) -> tuple[np.ndarray, Carry]:
        """The action `[*batch, *action_shape]` for `observation` `[*batch, *observation_shape]`.

        The observation is unmasked and unscaled. In a dict or tuple, each part has the batch shape in front. A policy
        that learned from a table also takes a dict by column name, categories as text, and missing readings.
        `first` `[*batch]` marks the rows that start an episode. `mask` `[*batch, N]` marks the allowed choices.
        `reward` `[*batch]` is that of the step before, which only a model that reads rewards needs.
        """
        action, carry = self.explore(observation, carry, first, Exploration(sampled=not deterministic), mask, reward)
        return self.spec.table.with_action_texts(action), carry

    def act_guarded(
        self,
        observation: Any,
        carry: Carry,
        applied_action: Any = None,
        first: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reward: ArrayLike | None = None,
    ) -> tuple[np.ndarray, Carry, np.ndarray]:
        """Like `act`, and also the status `[*batch]`: 0 if fine, 1 if readings are held, 2 if unlike the training data.

        `applied_action` is what was really applied in the step before. None stands for the policy's own action.
        """
        spec = self.spec
        observation, reset, allowed = self._inputs(observation, carry, first, mask, lenient=True)
        entries = math.prod(getattr(spec.actions, "shape", ()))
        if isinstance(applied_action, Mapping) and set(spec.table.action) == set(applied_action):
            applied_action = np.stack([np.array(applied_action[name], dtype=object) for name in spec.table.action], -1)
        applied = np.array(applied_action, dtype=object)
        if applied_action is not None and applied.size != reset.size * entries:
            raise ValueError(f"applied_action has shape {applied.shape}, but needs {entries} entries for each row.")
        applied = np.broadcast_to(applied, reset.size * entries) if applied_action is None else applied
        texts = spec.table.action_categories or {0: getattr(spec.actions, "labels", ())}
        numbers = [
            texts.get(at % entries, ()).index(it) if isinstance(it, str) else math.nan if it is None else it
            for at, it in enumerate(applied.ravel())
        ]
        tensors = torch.tensor(reset), torch.tensor(np.array(numbers, np.float64).reshape(*reset.shape, entries))
        choose = self._choice(Exploration(), allowed, reward, carry, reset, lenient=True)
        carry, status = guarded_act(self._actor, spec.centered(spec.raw_tensors(observation)), carry, *tensors, choose)
        return spec.table.with_action_texts(spec.actions.decode(carry["action"].numpy())), carry, status.numpy()

    def explore(
        self,
        observation: Any,
        carry: Carry,
        first: ArrayLike | None,
        how: Exploration,
        mask: ArrayLike | None = None,
        reward: ArrayLike | None = None,
    ) -> tuple[np.ndarray, Carry]:
        """Like `act`, with exploration. The new carry holds the action that was taken, noise included."""
        spec = self.spec
        observation, reset, allowed = self._inputs(observation, carry, first, mask)
        if fault := spec.find_invalid(observation):
            hint = " To hold missing readings, train with env.missing.hold." * (
                spec.table.hold is None and "NaN" in fault
            )
            raise ValueError(f"The observation holds {fault} that would stay in the carry.{hint}")

        choose = self._choice(how, allowed, reward, carry, reset)
        step, frames = partial(act, self._actor, how=choose), spec.centered(spec.raw_tensors(observation))
        # A replay would not see another mask or reward, or the state that a plug-in keeps in Python.
        if not (any(how) or self._plugins or self._model.reads_rewards) and allowed is None:
            step = partial(self._traced, step)
        carry = step(frames, carry, torch.from_numpy(reset.copy()))
        if (
            "age" in carry
            and (lost := is_lost(carry["age"], spec.table.hold).reshape(-1, len(spec.needed_entries))).any()
        ):
            names = [spec.table.observation[entry] for entry in np.compress(lost.any(0), spec.needed_entries)]
            problem = f"{format_names(names)} has had no reading within env.missing.hold={spec.table.hold} steps"
            warnings.warn(f"{problem}. Training left out such steps, so do not rely on this action.", stacklevel=3)
        return spec.actions.decode(carry["action"].numpy()), carry

    def _inputs(
        self, observation: Any, carry: Carry, first: ArrayLike | None, mask: ArrayLike | None, lenient: bool = False
    ) -> tuple[Observation, np.ndarray, Tensor | None]:
        """Checks the shapes. If it is `lenient`, a cell that cannot be read counts as missing."""
        spec = self.spec
        if mask is None and spec.table.mask and hasattr(observation, "keys"):
            mask = spec.table.mask_in(observation)
        observation = self._arrays(observation, lenient)
        batch_shape = self._batch_shape(observation, carry)
        reset = np.zeros(batch_shape, dtype=bool) if first is None else np.asarray(first, dtype=bool)
        if reset.shape != batch_shape:
            raise ValueError(f"first has shape {reset.shape}, but the batch shape is {batch_shape}.")
        return observation, reset, self._allowed(mask, batch_shape)

    def _choice(
        self,
        how: Exploration,
        allowed: Tensor | None,
        reward: Any,
        carry: Carry,
        reset: np.ndarray,
        lenient: bool = False,
    ) -> Choice:
        rewards = None
        if self._model.reads_rewards:
            rewards = torch.tensor(np.broadcast_to(np.asarray(reward, np.float64), reset.shape))
            if (
                not (lenient and reward is not None)
                and (~rewards.isfinite() & carry["started"] & ~torch.tensor(reset)).any()
            ):
                raise ValueError("This policy reads the reward of the step before. Pass it: policy.act(..., reward=).")
        return Choice(partial(self._choose, how=how, allowed=allowed), how.sampled, rewards)

    def _choose(self, output: Tensor, how: Exploration, allowed: Tensor | None) -> Tensor:
        sampled, noise, random_share = how
        if self.spec.discrete:
            # The Gumbel-max trick: the argmax of the noisy scores is a sample from their softmax.
            choice = output - (-torch.rand_like(output).log()).log() if sampled else output
        else:
            choice = (output + noise * torch.randn_like(output)).clamp(-1, 1) if noise else output
        if random_share:
            at_random = torch.rand(*choice.shape[:-1], 1) < random_share
            choice = torch.where(at_random, 2 * torch.rand_like(choice) - 1, choice)
        if self.spec.discrete:
            return best_action(self._actor, only_allowed(choice, allowed))
        return self.spec.amounts.snap(choice)

    def _allowed(self, mask: ArrayLike | None, batch_shape: tuple[int, ...]) -> Tensor | None:
        if mask is None:
            return None
        if not self.spec.discrete:
            raise ValueError("A mask limits discrete actions, and this policy's are continuous.")
        choices, given = self.spec.choices, np.asarray(mask)
        if (
            given.shape not in ((*batch_shape, choices.mask_size), (choices.mask_size,))
            or not np.isin(given, (0, 1)).all()
        ):
            raise ValueError(
                f"The mask must hold a Boolean for each action, in shape {(*batch_shape, choices.mask_size)}."
            )
        allowed = choices.allowed(torch.tensor(given.astype(bool)))
        if not all(branch.any(-1).all() for branch in choices.split(allowed)):
            raise ValueError("The mask allows no action.")
        return allowed

    def _arrays(self, observation: Any, lenient: bool) -> Observation:
        """The observation in float64: the parts that the agent sees, or a single array."""
        shapes, table = self.spec.frame_shape, self.spec.table
        if table.observation:
            if hasattr(observation, "keys"):  # a dict, or a row of a data frame
                return table.from_names(observation, self.spec.needed_entries, lenient)
            cells = np.asarray(observation, dtype=None if hasattr(observation, "dtype") else object)
            if cells.shape[-1:] == (len(table.observation),):
                return table.from_cells(cells, self.spec.needed_entries, lenient)
            return np.zeros(cells.shape)  # `_batch_shape` explains the mistake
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
        expected = {name: (*batch_shape, *shape) for name, shape in self._carry_shapes.items()}
        found = {name: tuple(part.shape) for name, part in carry.items()} if isinstance(carry, dict) else carry
        if not isinstance(found, dict) or found != expected:
            problem = f"The carry is {found}, but observations with batch shape {batch_shape} need {expected}."
            raise ValueError(f"{problem} Start from policy.initial_carry({', '.join(map(str, batch_shape))}).")
        return batch_shape

    def save(self, path: Path) -> None:
        weights = {
            name: it.cfloat() if it.is_complex() else it.float() for name, it in self._actor.state_dict().items()
        }
        content: dict[str, Any] = {"spec": self.spec.to_dict(), "model": asdict(self._model), "weights": weights}
        content |= {"swaps": self._swaps} if self._swaps else {}
        if self._plugins:
            content["plugins"] = self._plugins  # so that loading can name a missing plugin
        save_tensors(path, FORMAT, FORMAT_VERSION, content)


def _in_precision(network: Network, dtype: torch.dtype) -> Network:
    """`Module.to` would drop the imaginary part of a complex weight."""
    for tensor in chain(network.parameters(), network.buffers()):
        if tensor.is_complex():
            tensor.data = tensor.data.to(dtype.to_complex())
    return network.double() if dtype == torch.float64 else network.float()


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Load a run folder's last policy, or a `policy.pt` or `best.pt` from anywhere."""
    file = Path(path).expanduser()
    stored = load_tensors(file := file / "policy.pt" if file.is_dir() else file, FORMAT, FORMAT_VERSION)
    with as_damaged(file, FORMAT):
        schema = MEMORIES.get(stored["model"]["name"], stored.get("plugins", ())).config
        # Earlier releases stored mingru's `timescale` with every memory.
        model = schema(**{key: it for key, it in stored["model"].items() if (key, it) != ("timescale", None)})
        ACTORS.get(model.actor, stored.get("plugins", ()))
        spec, weights = Spec.from_dict(stored["spec"]), stored["weights"]
        require_weights_fit(lambda: Actor(spec, model), weights, model.num_layers + len(model.head_sizes))
        return Policy(spec, model, weights, stored.get("swaps"))

"""A policy as an ONNX graph of one step, including its mask, scales and carry. docs/export.md specifies it."""

import json
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from rrl.core import DivergedError, UserError
from rrl.core.observations import Shape, named_parts
from rrl.data import Carry, ContinuousActions, MultiDiscreteActions, Spec
from rrl.data.blocks import BLUR
from rrl.deploy.acting import Choice, act_or_skip
from rrl.deploy.guard import guarded_act
from rrl.deploy.policy import Exploration, Policy
from rrl.nn import best_action, only_allowed

FORMAT_VERSION, OPSET = 1, 18
CHECK_ROWS, CHECK_STEPS, TOLERANCE = 3, 100, 1e-4


def _inputs(policy: Policy) -> dict[str, Shape]:
    """The graph's observation inputs: the whole array, or the parts of a dict that the policy sees."""
    shapes = named_parts(policy.spec.observation_shape)
    return {f"observation.{name}".rstrip("."): shapes[name] for name in named_parts(policy.spec.frame_shape)}


class _Step(nn.Module):
    """The carry is one flat float32 row, so that a control loop need not know what it holds."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.spec, self.network = policy.spec, policy.network().requires_grad_(False)
        self.shapes = {name: tuple(part.shape) for name, part in policy.initial_carry().items()}
        self.sizes = {name: math.prod(shape) for name, shape in self.shapes.items() if math.prod(shape)}

    def forward(
        self,
        parts: list[Tensor],
        carry: Tensor,
        first: Tensor,
        applied: list[Tensor],
        rewards: list[Tensor],
        masks: list[Tensor],
    ) -> tuple[Tensor, ...]:
        """`applied` holds one tensor for a guarded export, and so do `rewards` and `masks` if they are read."""
        spec, rows = self.spec, carry.shape[0]
        state = {name: carry.new_zeros(rows, *shape) for name, shape in self.shapes.items()}
        for name, piece in zip(self.sizes, carry.split(list(self.sizes.values()), 1), strict=True):
            state[name] = piece.reshape(rows, *self.shapes[name])
        state |= {
            "started": state["started"] > 0,
            "action": state["action"].long() if spec.discrete else state["action"],
        }
        raw = dict(zip(named_parts(spec.frame_shape), parts, strict=True))
        for marker in spec.table.numeric_markers:
            is_marked = (raw[""].float() == marker) & torch.tensor(spec.table.is_number or True)
            raw[""] = torch.where(is_marked, math.nan, raw[""])
        if spec.origin:  # the port is float64, and only the offset from here fits in float32
            raw[""] = spec.centered(raw[""]).float()
        first = first | ~state["started"]  # a carry of zeros stands for the initial carry, which need not be zero

        def pick(output: Tensor) -> Tensor:
            if not spec.discrete:
                return spec.amounts.snap(output)
            return best_action(self.network, only_allowed(output, spec.choices.allowed(masks[0]) if masks else None))

        choose = Choice(pick, reward=rewards[0] if rewards else None)
        if applied:
            entries = applied[0].reshape(rows, math.prod(applied[0].shape[1:]))
            state, status = guarded_act(self.network, raw.get("", raw), state, first, entries, choose)
            return self._decoded(state["action"]), self.flatten(state, rows), status
        state = act_or_skip(self.network, raw.get("", raw), state, first, choose)[0]
        return self._decoded(state["action"]), self.flatten(state, rows)

    def flatten(self, carry: Carry, rows: int) -> Tensor:
        return torch.cat([carry[name].float().reshape(rows, size) for name, size in self.sizes.items()], 1)

    def _decoded(self, action: Tensor) -> Tensor:
        """The action in the user's units. A single discrete action stays an index, as torch has no text tensors."""
        actions = self.spec.actions
        if isinstance(actions, ContinuousActions):
            return actions.to_user_units(action)
        if isinstance(actions, MultiDiscreteActions) and len(actions.branches) > 1:
            chosen = [
                torch.as_tensor(values)[entry] for values, entry in zip(actions.values, action.unbind(1), strict=True)
            ]
            return torch.stack(chosen, 1).reshape(-1, *actions.shape)
        return action


def to_onnx(policy: Policy, about: dict[str, Any], guard: bool = False) -> onnx.ModelProto:
    """`about` goes into the file's metadata."""
    step, inputs, batch = _Step(policy).eval(), _inputs(policy), {0: torch.export.Dim("batch")}
    _require_actions_fit_float32(policy.spec)
    floats = torch.float64 if policy.spec.origin else torch.float32
    observations = [torch.zeros(2, *shape, dtype=floats) for shape in inputs.values()]
    applied = [torch.zeros(2, *getattr(policy.spec.actions, "shape", ()))] * guard
    masks = [torch.ones(2, len(policy.spec.table.mask), dtype=torch.bool)] if policy.spec.table.mask else []
    rewards = [torch.zeros(2)] * policy.model.reads_rewards
    example = (
        observations,
        torch.zeros(2, sum(step.sizes.values())),
        torch.zeros(2, dtype=torch.bool),
        applied,
        rewards,
        masks,
    )
    labelled = policy.spec.discrete and len(policy.spec.choices.branches) == 1
    action_port, dynamic = (
        "position" if labelled else "action",
        ([batch] * len(inputs), batch, batch, [batch] * guard, [batch] * len(rewards), [batch] * len(masks)),
    )
    names = [*inputs, "carry", "first", *["applied_action"] * guard, *["reward"] * len(rewards), *["mask"] * len(masks)]
    ports: dict[str, Any] = {"input_names": names, "output_names": [action_port, "next_carry", *["status"] * guard]}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter warns only about torch's internals
        program = torch.onnx.export(step, example, dynamic_shapes=dynamic, opset_version=OPSET, verbose=False, **ports)
    assert program
    model = program.model_proto
    if labelled:
        labels = policy.spec.actions.decode(np.arange(policy.spec.actions.size))
        table = onnx.numpy_helper.from_array(labels.astype(object) if labels.dtype.kind == "U" else labels, "labels")
        model.graph.initializer.append(table)
        model.graph.node.append(onnx.helper.make_node("Gather", ["labels", "position"], ["action"]))
        output = onnx.helper.make_tensor_value_info("action", table.data_type, ["batch", *labels.shape[1:]])
        model.graph.output[0].CopyFrom(output)
    if masks:
        _make_mask_optional(model, masks[0].shape[1])
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
    model.ir_version = onnx.helper.find_min_ir_version_for(list(model.opset_import))  # so that older runtimes load it
    metadata = {"format_version": FORMAT_VERSION} | about
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model


def _require_actions_fit_float32(spec: Spec) -> None:
    for low, high in () if spec.discrete else zip(spec.amounts.low, spec.amounts.high, strict=True):
        if 0 < BLUR * (high - low) < np.spacing(np.float32(max(-low, high))):
            problem = f"The graph's float32 cannot resolve actions from {low:.10g} to {high:.10g}"
            raise UserError(f"{problem}. Subtract their usual level in the log, or use rrl.load_policy.")


def _make_mask_optional(model: onnx.ModelProto, size: int) -> None:
    """An input with an initializer may be left out. Its one row, which allows everything, is repeated for the batch."""
    graph, helper = model.graph, onnx.helper
    for node in graph.node:
        node.input[:] = ["mask_rows" if name == "mask" else name for name in node.input]
    graph.input[-1].CopyFrom(helper.make_tensor_value_info("mask", onnx.TensorProto.BOOL, ["batch_or_1", size]))
    graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1, size), dtype=bool), "mask"))
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([size]), "mask_size"))
    graph.node.insert(0, helper.make_node("Shape", ["first"], ["mask_batch"]))
    graph.node.insert(1, helper.make_node("Concat", ["mask_batch", "mask_size"], ["mask_shape"], axis=0))
    graph.node.insert(2, helper.make_node("Expand", ["mask", "mask_shape"], ["mask_rows"]))


def is_guarded(path: Path) -> bool:
    """False also if there is no such ONNX file."""
    with suppress(OSError, DecodeError):
        return any(port.name == "status" for port in onnx.load(path, load_external_data=False).graph.output)
    return False


def check_against(policy: Policy, content: bytes, guard: bool = False) -> float:
    """Runs the graph and the policy on random episodes with resets. Returns the largest error in action or carry."""
    session, rng = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]), np.random.default_rng(0)
    step, carry, worst = _Step(policy), policy.initial_carry(CHECK_ROWS), 0.0
    onnx_carry, ties = np.zeros((CHECK_ROWS, sum(step.sizes.values())), np.float32), 0
    for parts in _random_observations(step, rng):
        first = rng.random(CHECK_ROWS) < 0.05
        inputs = dict(zip(_inputs(policy), parts.values(), strict=True))
        if policy.spec.table.mask:
            inputs["mask"] = _random_mask(policy.spec, rng)
        if policy.model.reads_rewards:
            shift, std = step.network.encoder.reward_scales[:2].tolist()
            inputs["reward"] = rng.normal(shift, std, CHECK_ROWS).astype(np.float32)
        given = inputs.get("mask"), inputs.get("reward")
        if guard:  # NaN stands for the policy's own last action
            inputs["applied_action"] = np.full(
                (CHECK_ROWS, *getattr(policy.spec.actions, "shape", ())), np.nan, np.float32
            )
            _, carry, status = policy.act_guarded(parts.get("", parts), carry, None, first, *given)
        else:
            with warnings.catch_warnings(action="ignore"):  # about the long gaps among the random readings
                _, carry = policy.explore(parts.get("", parts), carry, first, Exploration(), *given)
        action = policy.spec.actions.decode(carry["action"].numpy())
        onnx_action, onnx_carry, *onnx_status = session.run(None, inputs | {"carry": onnx_carry, "first": first})
        ties += guard and bool((onnx_status[0] != status).any())
        expected = step.flatten(carry, CHECK_ROWS).numpy()
        if policy.spec.discrete and (onnx_action != action).any():  # rounding may break a tie differently
            onnx_carry, ties = expected, ties + 1
        elif not policy.spec.discrete:
            worst = np.maximum(worst, np.abs(onnx_action - action).max() / max(1, np.abs(action).max()))
        worst = np.maximum(worst, (np.abs(onnx_carry - expected) / np.maximum(1, np.abs(expected))).max())
    if not worst <= TOLERANCE or ties > 1:
        difference = f"by {worst:.2g} and in {ties} choices"
        raise DivergedError(f"The ONNX graph differs from the policy, {difference}, so it is not written.")
    return float(worst)


def _random_observations(step: _Step, rng: np.random.Generator) -> Iterator[dict[str, np.ndarray]]:
    """A random walk on the data's scales, as observations by part. Hidden entries are noise."""
    spec, encoder = step.spec, step.network.encoder
    mean, std, change = (part.numpy() for part in (encoder.frame_mean, encoder.frame_std, encoder.change_std))
    numbers = mean + std * rng.normal(size=(CHECK_ROWS, len(mean)))
    for _ in range(CHECK_STEPS):
        numbers = numbers + change * rng.normal(size=numbers.shape)
        pieces = np.split(numbers, np.cumsum(list(spec.vector_sizes.values()), dtype=int), 1)
        numeric, parts = dict(zip(spec.vector_sizes, pieces, strict=False)), {}
        for name, shape in named_parts(spec.frame_shape).items():
            if name in spec.labels:
                starts, counts = np.array(spec.labels[name]).T
                seen = starts + rng.integers(counts, size=(CHECK_ROWS, len(counts)))
            else:
                seen = numeric[name] if name in numeric else rng.integers(256, size=(CHECK_ROWS, *shape))
            parts[name] = visible = seen.reshape(CHECK_ROWS, *shape).astype(np.float32)
            if name in spec.inner:
                parts[name] = np.zeros((CHECK_ROWS, *named_parts(spec.observation_shape)[name]), np.float32)
                parts[name][..., list(spec.inner[name])] = visible
        yield {"": _raw_observation(spec, parts[""], rng)} if "" in parts else parts


def _raw_observation(spec: Spec, frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A single array around the numbers in `frame`, with hidden entries, categories and missing readings."""
    if not (spec.observe or spec.one_hot_layout or spec.table.hold is not None or spec.origin):
        return frame
    raw = rng.normal(size=(CHECK_ROWS, *named_parts(spec.observation_shape)[""])).astype(np.float32)
    raw[..., [entry for entry, _ in spec.one_hot_layout] or list(spec.observe or range(raw.shape[-1]))] = frame
    for entry, labels in spec.table.categories.items():
        raw[:, entry] = rng.integers(len(labels), size=CHECK_ROWS)
    raw = raw + np.array(spec.origin) if spec.origin else raw
    return raw if spec.table.hold is None else np.where(rng.random(raw.shape) < 0.2 / raw.shape[-1], np.nan, raw)


def _random_mask(spec: Spec, rng: np.random.Generator) -> np.ndarray:
    """It allows at least the first choice of each entry."""
    mask = rng.random((CHECK_ROWS, spec.choices.mask_size)) < 0.5
    mask[:, np.cumsum([0, *getattr(spec.actions, "counts", [1])[:-1]])] = True
    return mask

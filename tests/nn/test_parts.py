"""Images and labels beside numbers, with any leading shape, and whole networks under `torch.vmap`."""

import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.func import functional_call, stack_module_state
from torch.testing import assert_close

import rrl
from helpers import MODELS, ROOT, config_for, pendulum
from rrl.config import EnvConfig
from rrl.core.observations import flatten, map_parts
from rrl.data.prepare.infer_spec import infer_spec
from rrl.deploy.policy import Policy
from rrl.nn.encoder import ConvEncoder, OneHot
from rrl.nn.networks import Actor


def policy_for(sees, does, *options):
    env = gym.make("toy_envs:Anything-v0", sees=sees, does=does)
    spec = infer_spec(None, env, EnvConfig(observe=None))
    env.observation_space.seed(0)
    return Policy.of(Actor(spec, config_for(spec, "model.previous_action=true", *options).model)), env.observation_space


def draw(policy, space, *leading):
    """Observations `[*leading, ...]`, by dotted name."""
    samples = [flatten(space.sample()) for _ in range(int(np.prod(leading)))]
    parts = map_parts(lambda *parts: np.reshape(parts, (*leading, *np.shape(parts[0]))), *samples)
    return parts.get("", parts)


def test_labels_become_one_hot_from_their_own_start():
    assert OneHot(((-1, 3), (5, 2)))(torch.tensor([[1, 5], [-1, 6]])).tolist() == [[0, 0, 1, 1, 0], [1, 0, 0, 0, 1]]


def test_channels_last_and_first_are_the_same_picture_and_are_standardised():
    pixels = torch.tensor([[10.0, 20, 30], [2, 4, 8]])
    last, first = ConvEncoder((9, 11, 3), "last", 5), ConvEncoder((3, 9, 11), "first", 5)
    last.pixels.copy_(pixels)
    first.layers = last.layers
    images = torch.randint(50, (4, 9, 11, 3), dtype=torch.uint8)
    assert_close(last(images), first(((images - pixels[0]) / pixels[1]).permute(0, 3, 1, 2)))


@pytest.mark.parametrize("batch_shape", [(), (2,), (2, 3)])
@pytest.mark.parametrize("sees", ["channels_first", "stacked_images", "nested"])
def test_any_leading_shape_equals_frame_by_frame(sees, batch_shape):
    policy, space = policy_for(sees, "box")
    network, frames = policy.network(), policy.spec.tensors(draw(policy, space, *batch_shape, 3))
    actions, first = torch.randn(*batch_shape, 3, 2), torch.zeros(*batch_shape, 3, dtype=torch.bool)
    whole, _ = network(frames, actions, network.initial_carry(*batch_shape), first)
    for row in np.ndindex(batch_shape):
        carry = network.initial_carry()
        for step in range(3):
            at = (*row, slice(step, step + 1))
            output, carry = network(map_parts(lambda part, at=at: part[at], frames), actions[at], carry, first[at])
            assert_close(output, whole[at], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("batch_shape", [(), (1,), (64,), (2, 3)])
@pytest.mark.parametrize("does", ["box", "branched"])
def test_a_depth_image_with_a_vector_acts_row_by_row_for_any_batch_shape(does, batch_shape):
    policy, space = policy_for("nested", does)
    steps, carry, actions = (
        [draw(policy, space, *batch_shape) for _ in range(2)],
        policy.initial_carry(*batch_shape),
        [],
    )
    for observation in steps:
        action, carry = policy.act(observation, carry)
        actions.append(action)
    for row in list(np.ndindex(batch_shape))[:3]:
        alone = policy.initial_carry()
        for observation, together in zip(steps, actions, strict=True):
            action, alone = policy.act(map_parts(lambda part, row=row: part[row], observation), alone)
            assert np.array_equal(action, together[row])


def test_a_wrong_part_or_carry_is_named_at_once():
    policy, space = policy_for("nested", "box")
    good, carry = draw(policy, space, 2), policy.initial_carry(2)
    for observation, held, message in [
        (good, policy.initial_carry(), r"initial_carry\(2\)"),
        (good | {"depth": good["depth"][0]}, carry, "different batch shapes"),
        (good | {"depth": good["depth"][..., 1:]}, carry, r"part depth has shape \(2, 1, 9, 8\)"),
        (good | {"arm.grip.0": [0, 2]}, carry, r"label 2.* in arm\.grip\.0"),
        (good["depth"], carry, "has no part"),
    ]:
        with pytest.raises(ValueError, match=message):
            policy.act(observation, held)


@pytest.mark.parametrize(("sees", "does"), [("binary", "box"), ("nested", "branched")])
@pytest.mark.parametrize("model", MODELS)
def test_an_ensemble_with_resets_under_vmap_equals_a_loop_and_so_do_its_gradients(model, sees, does):
    (policy, space), (other, _) = (policy_for(sees, does, f"model={model}", "model.num_layers=2") for _ in range(2))
    members, spec = [policy.network().double(), other.network().double()], policy.spec
    frames, first = spec.tensors(draw(policy, space, 50, 11), torch.float64), torch.rand(50, 11) < 0.1
    scores = torch.randn(50, 11, spec.actions.size, dtype=torch.float64)
    actions = spec.choices.pick(scores, lambda branch: branch.argmax(-1)) if spec.discrete else scores

    def run(weights, buffers):
        return functional_call(members[0], (weights, buffers), (frames, actions, members[0].initial_carry(50), first))[
            0
        ]

    weights, buffers = stack_module_state(members)
    together = torch.vmap(run)(weights, buffers).sin().sum(-1)
    assert together.shape == (2, 50, 11)
    together.sum().backward()

    for index, member in enumerate(members):
        # The reference knows no resets: each piece starts from a new carry, in torch's own fused kernel.
        pieces = []
        for row in range(50):
            cuts = sorted({0, *first[row].nonzero()[:, 0].tolist()})
            for at in ((row, slice(start, stop)) for start, stop in zip(cuts, [*cuts[1:], 11], strict=True)):
                piece = map_parts(lambda part, at=at: part[at], frames)
                pieces.append(member(piece, actions[at], member.initial_carry(), None)[0].sin().sum(-1))
        alone = torch.cat(pieces).reshape(50, 11)
        alone.sum().backward()
        assert_close(together[index], alone)
        for name, weight in member.named_parameters():
            assert_close(weights[name].grad[index], weight.grad)


def test_the_documented_ensemble_runs():
    for seed in range(2):
        rrl.train(pendulum("env.observe=[0,1]", f"seed={seed}", f"out=seed-{seed}"))
    blocks, names = re.findall(r"```python\n(.*?)```", (ROOT / "docs/shapes.md").read_text(), re.DOTALL), {}
    exec(next(block for block in blocks if "vmap" in block), names)
    assert names["outputs"].shape == (2, 50, 11, 2) and not torch.equal(*names["outputs"])

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from helpers import CONTINUOUS, CPU, DISCRETE, MODELS, SPECS, config_for, everything, random_episodes
from rrl.data.replay.logged import ReplayBuffer
from rrl.data.scales import Scales, measure_scales
from rrl.data.spec import Spec
from rrl.nn.encoder import HistoryEncoder


def encoder_for(spec, *overrides, scales=None):
    return HistoryEncoder(spec, config_for(spec, *overrides).model, scales)


def test_inputs_are_the_scaled_frame_its_change_the_last_action_and_the_opening():
    spec = Spec((1,), None, DISCRETE.actions)
    scales = Scales(torch.tensor([10.0]), torch.tensor([2.0]), torch.tensor([0.5]), 0.0, 1.0, 0.0)
    encoder = encoder_for(spec, "model.previous_action=true", scales=scales)
    frames, actions = torch.tensor([[12.0], [13.0], [8.0], [7.0]]), torch.tensor([3, 1, 2, 0])
    features, _ = encoder(frames, actions, encoder.initial_carry(), torch.tensor([False, False, True, False]))
    assert features[:, :7].tolist() == [
        [1.0, 0, 0, 0, 0, 0, 1],
        [1.5, 2, 0, 1, 0, 0, 0],
        [-1.0, 0, 0, 0, 0, 0, 1],
        [-1.5, -2, 1, 0, 0, 0, 0],
    ]


@pytest.mark.parametrize("batch_shape", [(), (1,), (3,), (2, 3)])
@pytest.mark.parametrize("frame_shape", [(3,), (3, 3)])
@pytest.mark.parametrize("model", MODELS)
def test_a_whole_sequence_equals_stepping_through_each_row(model, frame_shape, batch_shape):
    encoder = encoder_for(Spec(frame_shape, None, CONTINUOUS.actions), f"model={model}", "model.previous_action=true")
    frames, actions = torch.randn(*batch_shape, 3, *frame_shape), torch.randn(*batch_shape, 3, 2)
    features, _ = encoder(frames, actions, encoder.initial_carry(*batch_shape))
    for row in np.ndindex(batch_shape):
        carry = encoder.initial_carry()
        for step in range(3):
            feature, carry = encoder(frames[row][step][None], actions[row][step][None], carry)
            assert_close(feature[0], features[row][step])


def test_frames_with_time_folded_into_them_are_refused():
    encoder = encoder_for(CONTINUOUS)
    with pytest.raises(ValueError, match=r"\[3\].*\[2, 15\]"):
        encoder(torch.zeros(2, 5 * 3), torch.zeros(2, 5, 2), encoder.initial_carry(2))


@pytest.mark.parametrize("model", MODELS)
def test_only_models_with_memory_depend_on_the_past(model):
    encoder = encoder_for(DISCRETE, f"model={model}")
    frames, actions = torch.randn(2, 4, 3), torch.tensor([[0, 0, 0, 0], [1, 1, 1, 1]])
    frames[1, -1] = frames[0, -1]
    features, _ = encoder(frames, actions, encoder.initial_carry(2))
    assert torch.allclose(features[0, -1], features[1, -1]) == (model == "mlp")


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("model", ["lstm", "gru", "mingru"])
def test_with_enough_burn_in_a_slice_has_the_features_of_its_whole_episode(spec, model):
    episodes = random_episodes(spec, [9])
    encoder = encoder_for(spec, f"model={model}", "model.previous_action=true", scales=measure_scales(episodes, spec))
    actions = torch.as_tensor(spec.actions.encode(episodes.actions))
    whole, _ = encoder(
        torch.as_tensor(episodes.observations), torch.cat([actions[:1], actions]), encoder.initial_carry()
    )
    inputs = encoder.output_size - encoder.memory.output_size
    for burn_in, compared in [(8, slice(None)), (2, slice(inputs)), (0, slice(inputs))]:
        batch = everything(ReplayBuffer(episodes, spec, 3, burn_in, CPU))
        for window, features in enumerate(encoder.encode(batch)):
            start, stop = max(window - 2, 0), min(window + 1, 9)
            # With less burn-in the memory differs, but the change and the last action are still the true ones.
            assert_close(features[: stop - start + 1, compared], whole[start : stop + 1, compared])


def test_scales_widen_to_a_batchs_and_never_narrow():
    spec = Spec((2,), None, DISCRETE.actions)
    scales = Scales(torch.tensor([1.0, 0]), torch.tensor([2.0, 9]), torch.tensor([9.0, 0.5]), 0.0, 1.0, 0.0)
    frames = np.array([[4.0, 1], [-2, -1], [4, 1]], dtype=np.float32)
    replay = ReplayBuffer(replace(random_episodes(spec, [2]), observations=frames), spec, None, 0, CPU)
    encoder = encoder_for(spec, scales=scales)
    encoder.widen_scales(replay.sample(1))
    assert (encoder.frame_std.tolist(), encoder.change_std.tolist()) == ([3, 9], [9, 2])
    assert encoder.frame_mean.tolist() == [1, 0]

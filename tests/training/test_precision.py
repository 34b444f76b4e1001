import pytest
import torch
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

import rrl
from helpers import CONTINUOUS, CPU, DISCRETE, MODELS, assert_same_training, build, everything, pendulum, result_of
from rrl.training.updater import autocast_update, has_bfloat16

in_hardware = pytest.mark.skipif(not has_bfloat16(CPU), reason="needs a processor with bfloat16")
WIDE = "model.head_sizes=[128]"


@in_hardware
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("spec", "options"),
    [(CONTINUOUS, ["algo.penalty=exact"]), (CONTINUOUS, ["algo=sac"]), (DISCRETE, [])],
    ids=["cql", "sac", "discrete"],
)
def test_bfloat16_gives_nearly_the_losses_and_gradients_of_float32(spec, options, model):
    def outcome(precision):
        learner, replay = build(spec, *options, f"model={model}")
        metrics = autocast_update(learner, everything(replay), precision)
        return metrics, torch.cat([weight.grad.flatten() for weight in learner.parameters() if weight.grad is not None])

    (low, low_gradient), (full, gradient) = outcome("bfloat16"), outcome("float32")
    assert_close(low, full, rtol=0.03, atol=0.02)
    assert cosine_similarity(low_gradient, gradient, 0) > 0.99 and not torch.equal(low_gradient, gradient)


@in_hardware
def test_auto_casts_wide_networks_on_short_rows_only():
    def precision(*overrides):
        return result_of(rrl.train(pendulum("eval.episodes=0", *overrides)))["precision"]

    assert precision(WIDE) == "bfloat16"
    assert precision() == precision(WIDE, "train.seq_len=episode") == precision(WIDE, "train.burn_in=200") == "float32"


@in_hardware
def test_a_bfloat16_run_resumes_bit_for_bit(rrl_command):
    whole, halves = (rrl.train(pendulum(WIDE, f"train.steps={steps}")) for steps in (10, 5))
    assert rrl_command("resume", f"run={halves}", "train.steps=10")[0] == 0
    assert_same_training(halves, whole)


def test_without_the_hardware_auto_is_float32_and_bfloat16_is_refused(rrl_command, monkeypatch):
    monkeypatch.setattr("rrl.training.updater.has_bfloat16", lambda device: False)
    assert result_of(rrl.train(pendulum(WIDE)))["precision"] == "float32"
    status, _, err = rrl_command("train", *pendulum("train.precision=bfloat16"))
    assert status == 2 and "train.precision=auto" in err

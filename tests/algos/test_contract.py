"""What every learner must do, with every model."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad
from torch.testing import assert_close

from helpers import BRANCHED, CONTINUOUS, DISCRETE, MODELS, build, each_tensor, everything, gradients
from rrl.nn.encoder import HistoryEncoder

LAGRANGE = "algo.lagrange_threshold=1"
EXACT = pytest.param(CONTINUOUS, ("algo=cql", "algo.penalty=exact", LAGRANGE), id="cql exact")
SAMPLED = pytest.param(CONTINUOUS, ("algo=cql", "algo.penalty=sampled", LAGRANGE), id="cql sampled")
CHOOSING = pytest.param(DISCRETE, ("algo=cql", LAGRANGE), id="cql discrete")
OTHERS = [
    pytest.param(CONTINUOUS, ("algo=iql",), id="iql"),
    pytest.param(BRANCHED, ("algo=iql",), id="iql discrete"),
    pytest.param(CONTINUOUS, ("algo=td3_bc",), id="td3_bc"),
    pytest.param(CONTINUOUS, ("algo=sac", "algo.td_lambda=0.7"), id="sac"),
    pytest.param(BRANCHED, ("algo=dqn",), id="dqn"),
]
CLONING = [pytest.param(CONTINUOUS, ("algo=bc",), id="bc"), pytest.param(BRANCHED, ("algo=bc",), id="bc discrete")]
WITH_CRITICS = [EXACT, SAMPLED, CHOOSING, *OTHERS]
LEARNERS = [*WITH_CRITICS, *CLONING]
each_learner = pytest.mark.parametrize(("spec", "options"), LEARNERS)
each_with_a_critic = pytest.mark.parametrize(("spec", "options"), WITH_CRITICS)
each_exact_learner = pytest.mark.parametrize(("spec", "options"), [it for it in LEARNERS if it is not SAMPLED])
each_model = pytest.mark.parametrize("model", [f"model={name}" for name in MODELS])


def warmed(spec, *options):
    """A learner for which imitation already weighs, and all the slices of its data."""
    learner, replay = build(spec, *options, "model.previous_action=true")
    if hasattr(learner, "behavior"):
        learner.behavior.error.fill_(0.005)
    return learner, everything(replay)


def outcome(learner, batch):
    torch.manual_seed(1)
    losses, metrics = learner.losses(batch)
    return losses | metrics | gradients(learner, sum(losses.values()))


@each_model
@each_learner
def test_updates_move_every_weight_and_keep_them_finite(spec, options, model):
    learner, replay = build(spec, *options, model)
    before = copy.deepcopy(dict(learner.named_parameters()))
    for _ in range(3):
        learner.update(replay.sample(8))
    for name, weight in learner.named_parameters():
        assert weight.isfinite().all() and not torch.equal(weight, before[name]), name


@each_model
@each_exact_learner
def test_changing_one_slice_leaves_the_others_features_alone(spec, options, model):
    learner, batch = warmed(spec, *options, model)
    changed = each_tensor(batch, lambda tensor: torch.cat([tensor[:5], tensor[20:21], tensor[6:]]))
    others = torch.arange(len(batch.mask)) != 5
    for encoder in (module for module in learner.modules() if isinstance(module, HistoryEncoder)):
        before, after = encoder.encode(batch), encoder.encode(changed)
        assert torch.equal(before[others], after[others]) and not torch.equal(before[5], after[5])


@each_model
@each_exact_learner
def test_a_batch_is_the_sum_of_its_slices_taken_alone(spec, options, model, fixed_noise):
    """What divides by a spread over the whole batch is off."""
    off = {"algo=iql": ["algo.standardize_advantages=false"]}
    learner, batch = warmed(spec, *options, model, *off.get(options[0], []))
    batch = each_tensor(batch, lambda tensor: tensor[[19, 0, 7, 24, 13]])
    total = {}
    for row, mask in enumerate(batch.mask):
        for name, value in outcome(learner, each_tensor(batch, lambda tensor, row=row: tensor[row : row + 1])).items():
            total[name] = total.get(name, 0) + value * mask.sum() / batch.mask.sum()
    assert_close(outcome(learner, batch), total, atol=2e-5, rtol=1e-4)


def with_other_padding(batch):
    def scrambled(tensor, keep):
        junk = 5 * torch.randn_like(tensor) if tensor.is_floating_point() else tensor.flip(0)
        return torch.where(keep.reshape(*keep.shape, *[1] * (tensor.ndim - 2)), tensor, junk)

    used = torch.arange(batch.observations.shape[1]) <= (batch.burn_in + batch.mask.sum(1))[:, None]
    return replace(
        batch,
        **{name: scrambled(getattr(batch, name), used) for name in ("observations", "previous_actions")},
        **{name: scrambled(getattr(batch, name), batch.mask) for name in ("actions", "rewards", "terminated")},
    )


@each_model
@each_learner
def test_padding_values_change_no_loss_or_gradient(spec, options, model):
    learner, batch = warmed(spec, *options, model)
    assert not batch.mask.all()
    assert_close(outcome(learner, with_other_padding(batch)), outcome(learner, batch))


@each_model
@each_exact_learner
def test_padding_length_changes_no_loss_or_gradient(spec, options, model, fixed_noise):
    learner, batch = warmed(spec, *options, model)
    timed = ("observations", "previous_actions", "actions", "rewards", "terminated", "mask", "next_actions", "has_next")
    longer = replace(batch, **{name: pad(getattr(batch, name).movedim(1, -1), (0, 3)).movedim(-1, 1) for name in timed})
    assert_close(outcome(learner, longer), outcome(learner, batch), atol=2e-5, rtol=1e-4)


@each_learner
def test_each_loss_trains_only_its_own_weights(spec, options):
    learner, batch = warmed(spec, *options)
    trains = {"td": "critic", "penalty": "critic", "imitation": "actor", "spread": "actor"}  # else its namesake
    for name, loss in learner.losses(batch)[0].items():
        owner = trains.get(name.removesuffix("_loss"), name.removesuffix("_loss"))
        expected = {key for key, _ in learner.named_parameters() if key.startswith(f"{owner}.")}
        assert {key for key, grad in gradients(learner, loss).items() if grad.any()} <= expected, name
        assert set(gradients(learner, loss)) == expected, name


@pytest.mark.parametrize("part", ["encoder", "head"])
@each_with_a_critic
def test_the_target_network_sets_the_td_loss_alone(spec, options, part):
    learner, batch = warmed(spec, *options)
    before = outcome(learner, batch)
    for weight in getattr(learner.target, part).parameters():
        weight.mul_(1.5)
    after = outcome(learner, batch)
    moved = {name for name in before if "." not in name and before[name] != after[name]}
    if "algo=iql" in options:  # whose V and advantages rest on it too
        assert "value_loss" in moved and "q" not in moved
    else:
        assert moved == {"td_loss"}


@each_with_a_critic
def test_the_target_follows_at_the_rate_tau(spec, options):
    learner, batch = warmed(spec, *options, "algo.tau=0.25", "algo.critic_lr=0.1")
    before = copy.deepcopy(learner.target)
    learner.update(batch)
    for old, new, online in zip(*(net.parameters() for net in (before, learner.target, learner.critic)), strict=True):
        assert_close(new, 0.75 * old + 0.25 * online)


FOR_ALL = """algo.gamma=0.5 algo.tau=0.5 algo.critic_lr=0.01 algo.memory_lr_scale=0.05 algo.standardize_rewards=false
algo.reward_scale=7 algo.penalty_weight=7 algo.lagrange_threshold=0 model.hidden_size=5 model.num_layers=2
model.head_sizes=[9] model.differences=false model.layer_norm=false train.seq_len=3 train.burn_in=0""".split()  # noqa: SIM905
FOR_CONTINUOUS = ["algo.actor_lr=0.01", "algo.penalty=exact", "algo.num_repeat_actions=3", "algo.imitation=0"]
FOR_CONTINUOUS += ["algo.num_critics=3", "algo.backup_entropy=true", "algo.initial_temperature=9"]
FOR_CONTINUOUS += ["algo.history_dropout=0.5", "algo.imitation=90"]


@pytest.mark.parametrize(("spec", "options"), [(CONTINUOUS, FOR_ALL + FOR_CONTINUOUS), (DISCRETE, FOR_ALL)])
def test_every_option_changes_the_learning(spec, options):
    def third_update(*overrides):
        learner, replay = build(spec, *overrides)
        metrics = [learner.update(replay.sample(8)) for _ in range(3)][-1]
        return float(metrics["td_loss"]), float(metrics["penalty_loss"])

    default = third_update()
    assert third_update() == default
    assert [option for option in options if third_update(option) == default] == []
    assert third_update("model.previous_action=true") != third_update("model.previous_action=false")


@pytest.mark.parametrize(("threshold", "grows"), [(-100, True), (100, False)])
@pytest.mark.parametrize(("spec", "options"), [EXACT, SAMPLED, CHOOSING])
def test_the_lagrange_weight_grows_while_the_penalty_is_above_its_threshold(spec, options, threshold, grows):
    learner, batch = warmed(spec, *options, f"algo.lagrange_threshold={threshold}")
    learner.update(batch)
    metrics = learner.update(batch)
    assert (metrics["lagrange"] > 1) == grows
    assert_close(metrics["penalty_loss"], learner.config.penalty_weight * metrics["lagrange"] * metrics["penalty"])


def test_a_batchs_statistics_ignore_padding():
    learner, values, mask = build(CONTINUOUS)[0], torch.tensor([1.0, 1e9, 5.0]), torch.tensor([True, False, True])
    assert (learner.batch_mean(values, mask), learner.batch_std(values, mask)) == (3, 2)

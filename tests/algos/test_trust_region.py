"""The constraint that `cql` and `td3_bc` share: what sets its radius, and that a policy keeps within it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import rrl
from helpers import CONTINUOUS, SEED, build, everything, pendulum, random_episodes, result_of
from rrl.commands.job.summary import describe_move
from rrl.data.scales import measure_scales
from rrl.losses.trust_region import trust_radius

each_algo = pytest.mark.parametrize("algo", ["cql", "td3_bc"])
NOISE = 0.1


def headroom(rewards, lengths, terminate=False):
    episodes = random_episodes(CONTINUOUS, lengths, terminate=terminate)
    return measure_scales(replace(episodes, rewards=np.asarray(rewards, float)), CONTINUOUS).reward_headroom


@pytest.mark.parametrize("terminate", [False, True])
def test_headroom_equals_a_loop_over_all_stretches(terminate):
    lengths, rng = [300, 120, 40, 500, 260], np.random.default_rng(0)
    rewards, means = 3 + rng.normal(size=sum(lengths)).cumsum() / 10, []
    for index, own in enumerate(np.split(rewards, np.cumsum(lengths)[:-1])):
        ends = terminate and index % 2 == 0
        means += [own[start : start + 100].sum() / 100 for start in range(len(own)) if ends or start + 100 <= len(own)]
    unit = np.sqrt(np.square(rewards).mean()) if terminate else rewards.std()
    expected = (np.percentile(means, 95) - np.median(means)) / unit
    assert headroom(rewards, lengths, terminate) == pytest.approx(expected)


def test_headroom_counts_lasting_differences_and_neither_noise_nor_a_slow_start():
    rng, lengths = np.random.default_rng(0), [1000] * 30
    lasting = np.repeat(rng.normal(size=150), 200)
    assert headroom(lasting, lengths) > 1 and headroom(1000 * lasting + 7, lengths) == pytest.approx(
        headroom(lasting, lengths)
    )
    assert headroom(rng.normal(size=30_000), lengths) == pytest.approx(1.645 / 10, rel=0.2)
    assert headroom(np.tile(np.arange(1000).clip(max=100), 30), lengths) == 0 == headroom(np.ones(30_000), lengths)


def test_the_radius_grows_smoothly_with_either_kind_of_evidence():
    grid = np.linspace(0.01, 1, 100)
    radii = np.log([[float(trust_radius(gain, torch.tensor(noise))) for noise in grid] for gain in grid])
    for steps in (np.diff(radii, axis=0), np.diff(radii, axis=1)):
        assert steps.min() >= 0 and steps.max() < 0.7
    assert (
        radii[0, 0] < np.log(0.01) and radii[-1, 0] == pytest.approx(np.log(3), abs=0.01) and radii[0, -1] > np.log(100)
    )


def distances_moved(algo, headroom, slope, monkeypatch, noise=(NOISE, NOISE)):
    """Of each entry of the action, in units of `NOISE`, when Q rises without bound along both."""
    episodes, rng = random_episodes(CONTINUOUS, [500] * 4), np.random.default_rng(SEED)
    side = np.sign(np.delete(episodes.observations, episodes.first_frames + 500, axis=0)[:, :1] - 3)
    frames = np.sign(episodes.observations - 3) * [1, 0, 0]
    actions = 0.6 * side * [1, -1] + noise * rng.normal(size=(2000, 2))
    options = [f"algo={algo}", "model=mlp", "algo.actor_lr=0.01", "algo.critic_lr=0.01"]
    options += ["algo.num_repeat_actions=1"] * (algo == "cql")
    learner, replay = build(CONTINUOUS, *options, episodes=replace(episodes, observations=frames, actions=actions))
    learner.scales = replace(learner.scales, reward_headroom=headroom)
    monkeypatch.setattr(
        learner.critic.head,
        "score",
        lambda history, actions, frozen=False: slope * actions.sum(-1) + 0 * history[..., :1],
    )
    with monkeypatch.context() as patch:  # the noise is known at first, so that the actor never saturates
        learner.behavior.error.fill_(np.square(noise).mean())
        patch.setattr(learner.behavior, "record", lambda loss: None)
        for _ in range(100):
            learner.entry_errors.copy_(torch.tensor(noise).square())
            learner.update(replay.sample(16))
    for _ in range(300):
        metrics = learner.update(replay.sample(16))
    acted = learner.policy().act([[1, 0, 0], [-1, 0, 0]], learner.policy().initial_carry(2))[0]
    assert float(metrics["unexplained"]) == pytest.approx(
        np.square(noise).mean() / learner.scales.action_variance, rel=0.3
    )
    return (acted - [[0.6, -0.6], [-0.6, 0.6]]).mean(0) / NOISE


@pytest.mark.learning
@each_algo
@pytest.mark.parametrize(
    ("headroom", "slope", "least", "most"), [(0.05, 1e4, -0.3, 0.3), (0.42, 1e4, 0.6, 1.8), (0.42, 0.01, -0.3, 0.3)]
)
def test_however_steep_q_is_the_policy_moves_only_as_far_as_the_radius(algo, headroom, slope, least, most, monkeypatch):
    """The radii are 0 and 1.5. CQL stops short of it, since its sampled actions are partly saturated."""
    assert least < distances_moved(algo, headroom, slope, monkeypatch).mean() < most


@pytest.mark.learning
@each_algo
def test_a_noisy_entry_does_not_free_one_that_the_log_never_varies(algo, monkeypatch):
    noisy, quiet = distances_moved(algo, 0.05, 1e4, monkeypatch, noise=(0.5, 0))
    assert noisy > 2 and abs(quiet) < 0.3


@each_algo
def test_dropout_spares_the_present_frame_the_targets_and_held_out_losses(algo):
    learner, replay = build(CONTINUOUS, f"algo={algo}", "algo.history_dropout=0.5")
    batch = everything(replay)
    with torch.no_grad():
        plain = learner.features(batch)
    *dropped, target = learner.features(batch)
    assert torch.allclose(target, plain[2], atol=1e-6)
    for ours, whole in zip(dropped, plain, strict=False):
        changed = ~torch.isclose(ours, whole, atol=1e-6).all(0).all(0)
        assert changed.tolist() == [False] * 3 + [True] * 3 + [False] + [True] * 8  # frame, difference, start, memory
        assert float((ours[..., 7:] == 0).float().mean()) == pytest.approx(0.5, abs=0.08)


@each_algo
def test_the_summary_says_in_one_line_how_far_the_policy_moved_and_why(algo, rrl_command):
    out = rrl_command("train", *pendulum(f"algo={algo}", "out=run"))[1]
    (line,), found = [it for it in out.splitlines() if it.startswith("moved")], result_of("run")["trust_region"]
    assert f"{found['distance']:.2f} standard" in line and f"gain {found['headroom']:.2f}" in line
    assert f"{found['unexplained']:.0%} of its actions" in line
    assert "trust_region" not in result_of(rrl.train(pendulum(f"algo={algo}", "algo.imitation=0")))


@pytest.mark.parametrize(
    ("distance", "radius", "factor", "text"),
    [
        (0.4, 0.02, 1, "hardly"),
        (3.05, 3, 1, "3.05 standard"),
        (4, 0.02, 1, "4.00 standard"),
        (0.4, 1, 0.5, "limit by 0.5"),
    ],
)
def test_only_a_policy_that_is_near_the_clone_is_said_to_be(distance, radius, factor, text):
    assert text in describe_move(
        {"distance": distance, "radius": radius, "factor": factor, "headroom": 0, "unexplained": 0}
    )

"""Limits, several choices, a choice with an amount, and masks: in batches, in learning, in `act` and in ONNX."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose

import rrl
from helpers import CPU, DISCRETE, QUICK, SEED, build, everything, gradients, random_episodes
from logs import write_csv
from rrl.data import ContinuousActions, Episodes, MultiDiscreteActions, Spec
from rrl.data.replay import ReplayBuffer, RingBuffer

FAST = ["model=mlp", "model.hidden_size=16", "model.head_sizes=[32]", "train.seq_len=1", "train.burn_in=0"]
FAST += ["train.batch_size=64", "device=cpu", f"seed={SEED}", "eval.holdout=0"]


def exported(run, observations, **inputs):
    session, rows = onnxruntime.InferenceSession(rrl.export(run)), len(observations)
    inputs["applied_action"] = np.full((rows, *session.get_inputs()[3].shape[1:]), np.nan, "f4")
    carry = np.zeros((rows, session.get_inputs()[1].shape[1]), np.float32)
    return session.run(
        None, {"observation": np.float32(observations), "carry": carry, "first": np.ones(rows, bool)} | inputs
    )[0]


@pytest.mark.parametrize(
    ("actuator", "moves"), [((1,), [0.5, -1, 1 / 3]), ((), [-0.5, -1, 1 / 3])], ids=["actuator", "last action"]
)
def test_a_move_spans_what_one_step_can_reach_offline_and_online(actuator, moves):
    spec = Spec((2,), (0,), ContinuousActions((), (0,), (100,), (10,), actuator))
    frames, actions = np.array([[0, 20], [0, 25], [0, 5], [0, 10.0]]), np.array([25, 5, 10.0])  # 25 to 5 is too fast
    episodes = Episodes(frames, actions, np.zeros(3), np.zeros(3, bool), np.array([3]), np.ones(1, bool))
    ring = RingBuffer(spec, frames[0], 10, 1, None, 0, CPU)
    ring.start_episode(0, frames[0])
    for step, action in enumerate(actions):
        ring.add(0, action, 0.0, False, frames[step + 1], None, frames[step])
    for replay in (ReplayBuffer(episodes, spec, None, 0, CPU), ring):
        batch = replay.sample(1)
        assert_allclose(batch.actions.flatten(), moves, atol=1e-6)
        assert_allclose(batch.previous_actions.flatten()[1:], actions / 50 - 1, atol=1e-6)


@pytest.mark.slow
def test_with_no_actuator_the_rate_counts_from_the_last_action():
    rng = np.random.default_rng(0)
    data = {"obs": rng.normal(size=(60, 2)), "action": rng.uniform(-1, 1, (60, 2)), "reward": rng.random(60)}
    run = rrl.train(["algo=sac", "env.limits.rate=[0.05,null]", "env.limits.low=-0.5", *QUICK], data=data)
    policy, session = rrl.load_policy(run), onnxruntime.InferenceSession(rrl.export(run, guard=False))
    carry, flat, found = policy.initial_carry(), np.zeros((1, session.get_inputs()[1].shape[1]), "f4"), []
    for observation in 30 * rng.normal(size=(60, 2)):
        action, carry = policy.act(observation, carry, deterministic=False)
        other, flat = session.run(None, {"observation": np.float32([observation]), "carry": flat, "first": [False]})
        found.append([action, other[0]])
    changes = np.abs(np.diff(found, axis=0)).max(0)
    assert (changes[:, 0] <= 0.05 + 1e-6).all() and changes[0, 1] > 0.3 and np.min(found) >= -0.5


@pytest.mark.learning
def test_targets_keep_to_the_rate():
    """The reward is the position, which rises by at most 1 a step. From 0, Q is then 1 + 0.5 * 2 + ... = 4, not 10."""
    rng = np.random.default_rng(SEED)
    position = rng.uniform(0, 10, 2000)
    action = np.clip(position + rng.uniform(-1, 1, 2000), 0, 10)
    spec = Spec((1,), None, ContinuousActions((), (0,), (10,), (1,), (0,)))
    frames = np.stack([position, action], 1).reshape(-1, 1)
    episodes = Episodes(frames, action, action, np.zeros(2000, bool), np.ones(2000, int), np.ones(2000, bool))
    options = ["algo=td3_bc", "algo.gamma=0.5", "algo.standardize_rewards=false", "algo.reward_scale=1", "algo.tau=0.2"]
    options += ["algo.imitation=0", "algo.target_penalty=0", "algo.critic_lr=0.01", "algo.actor_lr=0.01"]
    learner, replay = build(spec, *options, *FAST, episodes=episodes)
    for _ in range(300):
        learner.update(replay.sample(64))
    batch = replay.slices(torch.tensor([position.argmin()]))
    assert 2.5 < learner.critic.head(learner.critic.encoder.encode(batch)[:, :1], torch.ones(1, 1, 1, 1)).mean() < 5.5


@pytest.mark.learning
@pytest.mark.parametrize("algo", ["bc", "td3_bc"])
@pytest.mark.slow
def test_a_choice_with_an_amount_comes_back_as_a_logged_label(algo):
    """Modes are mostly `cool` or `off`, whose average in the alphabet's order would be `heat`."""
    rng = np.random.default_rng(SEED)
    modes, amounts = rng.choice(["cool", "heat", "off"], 600, p=[0.3, 0.1, 0.6]), rng.uniform(0, 5, 600)
    data = {"obs": np.ones(600), "action_mode": modes, "action_amount": amounts, "terminated": np.ones(600)}
    options = [f"algo={algo}", *FAST, "algo.actor_lr=0.01", "train.steps=150"] + ["algo.critic_lr=0.01"] * (
        algo != "bc"
    )
    run = rrl.train(options, data=data | {"reward": (modes == "cool") - (amounts - 2.5) ** 2 / 10})
    policy = rrl.load_policy(run)
    mode, amount = policy.act([1], policy.initial_carry())[0]
    assert mode == ("off" if algo == "bc" else "cool") and 1.5 < amount < 3.5
    if algo == "bc":
        assert_allclose(exported(run, [[1]]), [[2, amount]], atol=1e-4)


def test_a_critic_scores_whole_choices_only():
    spec = Spec((3,), None, ContinuousActions((2,), (0, -1), (2, 1), labels=((0, 1, 2), ())))
    episodes = replace(random_episodes(spec, [4]), actions=np.array([[0, 0.5], [1, 0], [2, 1], [1, -1]]))
    head = build(spec, "algo=td3_bc", episodes=episodes)[0].critic.head
    actions = torch.tensor([[[0.1, 0.3, -0.2, 0.5], [-1, 1, -1, 0.5], [1, -1, -1, 0.5]]])
    between, whole, other = head(torch.ones(1, head.feature_size), actions)[0, 0].tolist()
    assert between == pytest.approx(whole) and whole != pytest.approx(other)


@pytest.mark.parametrize(
    ("labels", "options"),
    [(list(range(10, 70, 2)), ["env.action_type=discrete"]), ([0, 1], []), (["off", "on"], [])],
    ids=["thirty", "zeros and ones", "words"],
)
@pytest.mark.slow
def test_several_choices_need_no_simulator(labels, options):
    rng = np.random.default_rng(0)
    rows = [[rng.normal(), *rng.choice(labels, 3).tolist(), 1] for _ in range(400)]
    path = write_csv([["obs", "action_0", "action_1", "action_2", "reward"], *rows])
    run, observations = rrl.train([f"env.dataset={path}", *options, *QUICK]), rng.normal(size=(9, 1))
    policy = rrl.load_policy(run)
    actions = policy.act(observations, policy.initial_carry(9))[0]
    assert (
        actions.shape == (9, 3)
        and set(actions.ravel()) <= set(labels)
        and policy.spec.actions.counts == (len(labels),) * 3
    )
    if options:
        assert (exported(run, observations) == actions).all()


@pytest.mark.parametrize("algo", ["cql", "dqn", "bc"])
def test_the_score_of_a_forbidden_action_is_in_no_target_penalty_or_loss(algo):
    episodes = random_episodes(DISCRETE)
    masks = np.tile([True, True, True, False], (len(episodes.observations), 1))
    learner, replay = build(
        DISCRETE, f"algo={algo}", episodes=replace(episodes, actions=episodes.actions % 3, masks=masks)
    )
    batch = everything(replay)
    before = learner.losses(batch)[0]
    for name, bias in learner.named_parameters():
        if "head" in name and bias.shape == (4,):
            bias.data[3] += 100
    assert learner.losses(batch)[0] == before != learner.losses(replace(batch, allowed=None))[0]
    assert all(it.isfinite().all() for it in gradients(learner, sum(learner.losses(batch)[0].values())).values())


def test_a_policy_obeys_a_mask_in_python_by_column_and_in_onnx():
    rng = np.random.default_rng(0)
    masks = np.eye(3, dtype=bool)[actions := rng.integers(2, size=40)] | (rng.random((40, 3)) < 0.3)
    data = {"obs": rng.normal(size=40), "action": actions, "reward": np.ones(40)}
    data |= {f"action_mask_{at}": masks[:, at] for at in range(3)}
    run = rrl.train(QUICK, data=data)
    policy, observations = rrl.load_policy(run), data["obs"][:, None]
    chosen = policy.act(observations, carry := policy.initial_carry(40), mask=masks)[0]
    assert masks[np.arange(40), chosen].all() and (policy.act(data, carry)[0] == chosen).all()
    assert masks[np.arange(40), policy.act(observations, carry, deterministic=False, mask=masks)[0]].all()
    session = onnxruntime.InferenceSession(rrl.export(run))
    inputs = {"observation": np.float32(observations), "carry": np.zeros((40, session.get_inputs()[1].shape[1]), "f4")}
    inputs["applied_action"] = np.full(40, np.nan, "f4")
    assert (session.run(None, inputs | {"first": np.ones(40, bool), "mask": masks})[0] == chosen).all()
    assert (session.run(None, inputs | {"first": np.ones(40, bool)})[0] == policy.act(observations, carry)[0]).all()
    with pytest.raises(ValueError, match="allows no action"):
        policy.act(observations, carry, mask=[0, 0, 0])
    with pytest.raises(ValueError, match="the mask forbids"):
        rrl.train(QUICK, data=data | {"action_mask_0": ~masks[:, 0]})


def test_a_mask_of_several_choices_allows_their_combinations():
    actions = MultiDiscreteActions((2,), (0, 0), (2, 3))
    allowed = actions.allowed(torch.tensor([False, True, True, False, True]))
    assert actions.decode(np.flatnonzero(allowed)).tolist() == [[1, 0], [1, 2]]


def test_a_simulators_mask_is_obeyed_in_evaluation_and_online():
    data = {"obs": np.zeros(9), "action": np.arange(9) % 3, "reward": np.ones(9), "action_mask": np.ones((9, 3))}
    run = rrl.train(["env.id=toy_envs:OneAllowed-v0", "online.enabled=true", "online.warmup=20", *QUICK], data=data)
    assert rrl.evaluate(run)["returns"] == [5, 5]


def test_an_entry_with_a_limit_is_an_amount():
    data = {"obs": np.ones(50), "action_0": np.linspace(0, 1, 50), "action_1": np.arange(50) % 5 * 25}
    for limit, labels in (("[1,25]", ()), ("[1,null]", ((), (0, 25, 50, 75, 100)))):
        run = rrl.train(["algo=bc", f"env.limits.rate={limit}", *QUICK], data=data)
        assert rrl.load_policy(run).spec.actions.labels == labels

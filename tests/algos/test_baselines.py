"""BC, IQL and TD3+BC against their formulas, and what they need of the commands."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

import rrl
from helpers import (
    BRANCHED,
    CONTINUOUS,
    DISCRETE,
    QUICK,
    SEED,
    assert_same_training,
    bounded_slope,
    build,
    expected_radius,
    in_float64,
    metrics_of,
    pendulum,
    record,
    result_of,
    shared,
)
from rrl.commands.job.init_from import inherited_weights
from rrl.runs.folder import RunFolder

CRITIC = ("algo.gamma=0.9", "algo.standardize_rewards=false", "algo.reward_scale=1")


def q_of(critic, feature, action):
    return critic.head(feature[None], action[None, None]).flatten().tolist()


def floats(learner, batch, *names):
    return [float(learner.losses(batch)[0][f"{name}_loss"]) for name in names]


@pytest.mark.parametrize("standardize", [False, True])
@torch.no_grad()
def test_iql_equals_a_loop_over_the_formulas(standardize, monkeypatch):
    monkeypatch.setattr("rrl.algos.iql.MAX_ADVANTAGE", 1.5)  # which so small a batch exceeds
    options = ["algo.expectile=0.8", "algo.beta=4", f"algo.standardize_advantages={standardize}"]
    learner, batch = in_float64(CONTINUOUS, "algo=iql", *CRITIC, *options)
    learner.behavior.error.fill_(learner.scales.action_variance * (1 / 9 + 0.05))
    pi, now, slow = learner.actor(batch), learner.critic.encoder.encode(batch), learner.target.encoder.encode(batch)
    td, gaps, errors = [], [], []
    for b, t in batch.mask.nonzero().tolist():
        action, value, later = batch.actions[b, t], *learner.value(slow[b, t : t + 2]).flatten().tolist()
        target = float(batch.rewards[b, t]) + (0 if batch.terminated[b, t] else 0.9 * later)
        td += [(q - target) ** 2 for q in q_of(learner.critic, now[b, t], action)]
        gaps.append(min(q_of(learner.target, slow[b, t], action)) - value)
        errors.append(float((pi[b, t, :2].tanh() - action).square().mean()))
    assert min(gaps) < 0 < max(gaps)
    advantages = ((gaps - np.mean(gaps)) / np.std(gaps)).clip(-1.5, 1.5) / 3 if standardize else np.array(gaps)
    expected = [
        np.mean(td),
        np.mean([(0.8 if gap > 0 else 0.2) * gap**2 for gap in gaps]),
        np.mean(np.minimum(np.exp(4 * advantages), 100) * errors),
    ]
    assert floats(learner, batch, "td", "value", "imitation") == pytest.approx(expected, rel=1e-6)


@torch.no_grad()
def test_discrete_iql_equals_a_loop_over_the_formulas():
    learner, batch = in_float64(DISCRETE, "algo=iql", *CRITIC, "algo.beta=2")
    logits, now, slow = learner.actor(batch), learner.critic(batch), learner.target(batch)
    values, td, gaps, errors = learner.value(learner.target.encoder.encode(batch))[..., 0], [], [], []
    for b, t in batch.mask.nonzero().tolist():
        action, later = batch.actions[b, t], 0 if batch.terminated[b, t] else 0.9 * values[b, t + 1]
        td.append(float(now[b, t, action] - batch.rewards[b, t] - later) ** 2)
        gaps.append(float(slow[b, t, action] - values[b, t]))
        errors.append(-float(logits[b, t].softmax(0)[action].log()))
    weights = np.minimum(np.exp(2 * ((gaps - np.mean(gaps)) / np.std(gaps)).clip(-3, 3)), 100)
    expected = [np.mean(td), np.mean([(0.8 if gap > 0 else 0.2) * gap**2 for gap in gaps]), np.mean(weights * errors)]
    assert floats(learner, batch, "td", "value", "imitation") == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("alpha", ["null", 2.5])
@torch.no_grad()
def test_td3_bc_equals_a_loop_over_the_formulas(alpha, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.tensor([1.0, -4.0]).double().expand_as(like))
    options = [f"algo.alpha={alpha}", "algo.target_penalty=3", "algo.imitation=0.7"]
    learner, batch = in_float64(CONTINUOUS, "algo=td3_bc", *CRITIC, *options)
    learner.behavior.error.fill_(0.05)
    actions, guesses = (learner.actor(batch)[..., :2].tanh(), learner.behavior(learner.actor.encoder.encode(batch)))
    now, slow = learner.critic.encoder.encode(batch), learner.target.encoder.encode(batch)
    td, values, errors = [], [], []
    for b, t in batch.mask.nonzero().tolist():
        noisy = (actions[b, t + 1] + torch.tensor([0.2, -0.5]).double()).clamp(-1, 1)
        later = min(q_of(learner.target, slow[b, t + 1], noisy))
        later -= 3 * float((actions[b, t + 1] - guesses[b, t + 1]).square().mean())
        target = float(batch.rewards[b, t]) + (0 if batch.terminated[b, t] else 0.9 * later)
        td += [(q - target) ** 2 for q in q_of(learner.critic, now[b, t], batch.actions[b, t])]
        slope = bounded_slope(learner, now[b, t], actions[b, t], 0.05**0.5)
        values.append(
            float(slope @ actions[b, t]) if alpha == "null" else q_of(learner.critic, now[b, t], actions[b, t])[0]
        )
        errors.append(float((actions[b, t] - batch.actions[b, t]).square().mean()))
    scaling = 1, 2**0.5 / (2 * expected_radius(learner, 0.05) * 0.8 / 0.7 * 0.05**0.5)
    factor, weight = scaling if alpha == "null" else (2.5 / np.mean(np.abs(values)), 1)
    expected = [np.mean(td), -factor * np.mean(values), weight * np.mean(errors)]
    assert floats(learner, batch, "td", "actor", "imitation") == pytest.approx(expected, rel=1e-6)


@torch.no_grad()
def test_discrete_cloning_is_the_cross_entropy_of_each_branch():
    learner, batch = in_float64(BRANCHED, "algo=bc")
    logits, surprises = learner.actor(batch).exp(), []
    for b, t in batch.mask.nonzero().tolist():
        branches = zip(logits[b, t].split([7, 8, 5]), batch.actions[b, t], strict=True)
        surprises.append(-sum(math.log(odds[taken] / odds.sum()) for odds, taken in branches))
    assert floats(learner, batch, "imitation") == pytest.approx([np.mean(surprises)])


@pytest.mark.learning
def test_a_clone_samples_with_the_spread_of_its_data():
    rng = np.random.default_rng(0)
    data = record("Pendulum-v1", 10, act=lambda seen: np.float32(rng.normal(0.2, 0.3, 1)))
    options = ["algo=bc", "model=mlp", "env.id=Pendulum-v1", f"env.dataset={data}", "algo.actor_lr=0.01"]
    options += [f"seed={SEED}"]
    policy = rrl.load_policy(rrl.train([*QUICK, *options, "train.steps=400", "train.batch_size=32"]))
    drawn = policy.act(np.tile([-1.0, 0, 0], (4000, 1)), policy.initial_carry(4000), deterministic=False)[0]
    assert (drawn.mean(), drawn.std()) == pytest.approx((0.2, 0.3), abs=0.06)


@pytest.mark.draws
def test_only_cloning_does_without_rewards(rrl_command):
    rows = [f"{row // 10},{math.sin(row):.3f},{math.cos(row):.3f}" for row in range(200)]
    Path("log.csv").write_text("\n".join(["episode,observation,action", *rows]))
    status, out, err = rrl_command("train", *QUICK, "algo=bc", "env.dataset=log.csv", "out=run")
    assert status == 0 and "no rewards" in err and "held-out action error" in out and "fqe" not in out
    assert result_of("run")["dataset"]["return_mean"] is None and Path("run/curves.png").exists()
    assert rrl_command("resume", "run=run", "train.steps=6")[0] == rrl_command("report", "runs=run")[0] == 0
    assert 'id="curve-0"' in Path("run/report.html").read_text()
    status, _, err = rrl_command("eval", "run=run")
    assert status == 2 and "env.id=ID" in err and "fqe" not in err
    for options in (["algo=cql"], ["algo=iql"], ["algo=td3_bc"], ["algo=bc", "eval.method=fqe"]):
        status, _, err = rrl_command("train", *QUICK, "env.dataset=log.csv", *options)
        assert status == 2 and "needs rewards" in err and "algo=bc" in err


@pytest.mark.learning
def test_cloning_trains_on_a_real_log_that_has_no_rewards():
    """Its actions are coin flips, so an error much below a half would mean that they leak into the inputs."""
    (file,) = shared("csv-bonsai-noreward").glob("*.csv")
    run = rrl.train(["algo=bc", f"env.dataset={file}", "train.steps=300", "device=cpu", f"seed={SEED}"])
    result = result_of(run)
    assert (result["status"], result["dataset"]["steps"]) == ("finished", 5000)
    assert result["heldout"]["heldout_action_error"] == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("algo", ["algo=bc", "algo=iql", "algo=td3_bc"])
def test_a_resumed_run_equals_an_unbroken_one(algo, rrl_command):
    run = rrl.train(pendulum(algo))
    assert rrl_command("resume", f"run={run}", "train.steps=7")[0] == 0
    assert_same_training(run, rrl.train(pendulum(algo, "train.steps=7")))


@pytest.mark.parametrize(
    ("env_id", "algos"),
    [("Pendulum-v1", ["bc", "cql", "td3_bc", "iql", "sac"]), ("CartPole-v1", ["bc", "dqn", "iql", "dqn", "bc"])],
)
@pytest.mark.slow
def test_a_run_starts_as_the_policy_of_any_other_algorithm(env_id, algos):
    options = [*QUICK, f"env.id={env_id}", f"env.dataset={record(env_id)}"]
    source = rrl.train([*options, f"algo={algos[0]}"])
    for algo in algos[1:]:
        run = rrl.train([*options, f"algo={algo}", f"train.init_from={source}"])
        assert metrics_of(run)[0] == {"step": 0} | {
            key: result_of(source)[key] for key in ("return_mean", "return_std")
        }
        source = run


def test_after_cloning_the_rewards_are_measured_afresh():
    source = rrl.train(pendulum("algo=bc"))
    louder = record("Pendulum-v1", path="louder.hdf5", rewards=np.tile([0.0, 2000.0], 200))
    run = rrl.train([*QUICK, "algo=iql", f"train.init_from={source}", f"env.dataset={louder}"])
    assert RunFolder(run).load_checkpoint()["scales"]["reward_std"] == 1000


def test_after_cloning_with_no_data_the_rewards_are_measured_in_the_simulator():
    source = rrl.train(pendulum("algo=bc"))
    options = ["algo=sac", f"train.init_from={source}", "online.data_share=0", "train.env_steps=8", "eval.episodes=4"]
    run = rrl.train([*options, "env.kwargs.max_episode_steps=1", "device=cpu"])
    played, scales = metrics_of(run)[0], RunFolder(run).load_checkpoint()["scales"]
    assert scales["reward_shift"] == 0  # and with episodes of one step, a return is a reward
    assert scales["reward_std"] == pytest.approx(math.hypot(played["return_mean"], played["return_std"]))


def test_after_a_long_source_the_average_still_follows_the_new_run():
    learner, _ = in_float64(CONTINUOUS, "algo=td3_bc")
    own = learner.state_dict()
    assert inherited_weights(own, own | {"updates": torch.tensor(10**6)}, CONTINUOUS)["updates"] == 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["algo=iql", "algo.expectile=1"], "algo.expectile"),
        (["algo=iql", "algo.beta=-1"], "algo.beta"),
        (["algo=td3_bc", "algo.alpha=0"], "algo.alpha"),
        (["algo=td3_bc", "algo.alpha=1", "algo.actor_penalty=1"], "Set one of them to null"),
        (["algo=iql", "algo.return_range=1000"], "needs algo.standardize_rewards=false"),
        (["recipe=td3_bc", "train.cuda_graph=true"], "takes no train.cuda_graph"),
        (["recipe=rebrak"], "Did you mean rebrac?"),
        (["algo=iql", "algo.num_critics=3", "env=cartpole-mixed", "env.id=CartPole-v1"], "continuous actions only"),
        (["algo=bc", "algo.critic_lr=0.1"], "algo.critic_lr applies to algo=cql"),
        (["algo=bc", "online.enabled=true"], "only copy itself"),
        (
            ["algo=td3_bc", "env=cartpole-mixed", "env.id=CartPole-v1"],
            "as these are. Use algo=cql or algo=dt or algo=iql or algo=bc.",
        ),
    ],
)
def test_mistakes_are_named(options, message, rrl_command):
    data = [f"env.dataset={record('CartPole-v1', path='cart.hdf5')}"] * ("env=cartpole-mixed" in options)
    status, _, err = rrl_command("train", *pendulum(*options, *data))
    assert status == 2 and message in err


def test_a_saturated_td3_actor_is_drawn_back_to_where_it_has_a_gradient():
    learner, replay = build(CONTINUOUS, "algo=td3_bc", "algo.actor_lr=0.05")
    learner.actor.head[-1].bias.data[:2] = torch.tensor([30.0, -30.0])
    for _ in range(60):
        learner.update(batch := replay.sample(8))
    assert learner.actor(batch)[..., :2].abs().median() < 4

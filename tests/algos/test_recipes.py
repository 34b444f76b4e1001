"""Each recipe's losses against a plain loop over single transitions, written from its paper."""

import math

import numpy as np
import pytest
import torch
import yaml
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

import rrl
from helpers import CONTINUOUS, assert_same_training, config_of, in_float64, metrics_of, pendulum, random_episodes
from rrl.config.compose import Composer

EPISODES = random_episodes(CONTINUOUS)
RECIPES = ["cql", "td3_bc", "iql", "rebrac"]
SMOOTHING = torch.tensor([1.0, -4.0]).double()  # the standard normal draw, of which the second entry is clipped


def transitions():
    """(s, a, r, s', done, a'), read from the episodes. a' is None at an episode's last step."""
    states = torch.tensor(EPISODES.observations).double()
    actions, step = torch.tensor(EPISODES.actions).float().double(), 0
    for episode, length in enumerate(EPISODES.lengths):
        for time in range(length):
            following = actions[step + 1] if time + 1 < length else None
            state, successor = states[step + episode : step + episode + 2]
            yield state, actions[step], EPISODES.rewards[step], successor, EPISODES.terminated[step], following
            step += 1


def learner_and_batch(recipe, *options):
    """One row for each transition. Every target network differs from the network that it follows."""
    learner, batch = in_float64(CONTINUOUS, f"recipe={recipe}", "train.seq_len=1", "train.burn_in=0", *options, every=1)
    for weight in learner.target_actor.parameters() if getattr(learner, "target_actor", None) else ():
        weight.add_(0.1 * torch.randn(weight.shape))
    assert len(batch.mask) == len(EPISODES.rewards)
    return learner, batch


def standardized(learner, state):
    return (state - learner.scales.frame_mean) / learner.scales.frame_std


def q_values(learner, critic, state, action, layer_norm=False):
    """`[critics]`: each an MLP on the state and the action."""
    values = []
    for index in range(len(critic.head.weights[0])):
        x = torch.cat([standardized(learner, state), action])
        for depth, (weight, bias) in enumerate(zip(critic.head.weights, critic.head.biases, strict=True)):
            if depth:
                x = ((x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt() if layer_norm else x).relu()
            x = x @ weight[index] + bias[index, 0]
        values.append(x[0])
    return torch.stack(values)


def gaussian(learner, actor, state):
    mean, raw = actor.head(standardized(learner, state)).chunk(2)
    return Normal(mean, (6 * (raw + 1).sigmoid() - 5).exp())


def losses_of(learner, batch):
    return {name: float(loss) for name, loss in learner.losses(batch)[0].items()}


def mean(values):
    return float(torch.stack(values).mean())


@pytest.mark.parametrize(("backup_entropy", "critics"), [(False, 2), (True, 3)])
@torch.no_grad()
def test_cql(backup_entropy, critics, fixed_noise):
    """Equation 4 and appendix F of Kumar et al., on SAC's actor, with a temperature of 1 and a weight of 10."""
    options = [f"algo.backup_entropy={backup_entropy}", f"algo.num_critics={critics}"] * backup_entropy
    learner, batch = learner_and_batch("cql", *options)

    def sample(state, count):
        normal = gaussian(learner, learner.actor, state)
        actions = (normal.loc + normal.scale * torch.randn_like(torch.zeros(count, 2).double())).tanh()
        return list(
            zip(actions, TransformedDistribution(normal, TanhTransform()).log_prob(actions).sum(-1), strict=True)
        )

    td, penalty, actor, log_probs = [], [], [], []
    for state, action, reward, successor, done, _ in transitions():
        ((next_action, next_log_prob),) = sample(successor, 1)
        later = q_values(learner, learner.target, successor, next_action).min() - backup_entropy * next_log_prob
        q = q_values(learner, learner.critic, state, action)
        assert len(q) == critics
        td.append((q - reward - 0.99 * (not done) * later) ** 2)
        uniform = [(2 * it - 1, math.log(1 / 4)) for it in torch.rand_like(torch.zeros(10, 2).double())]
        candidates = [*uniform, *sample(state, 10), *sample(successor, 10)]
        total = sum((q_values(learner, learner.critic, state, it) - density).exp() for it, density in candidates)
        penalty.append(10 * (total.log() - q))
        ((own, log_prob),) = sample(state, 1)
        actor.append(log_prob - q_values(learner, learner.critic, state, own).min())
        log_probs.append(log_prob)
    expected = {"td_loss": mean(td), "penalty_loss": mean(penalty), "actor_loss": mean(actor), "temperature_loss": 0}
    assert losses_of(learner, batch) == pytest.approx(expected, rel=1e-6)
    with torch.enable_grad():
        (slope,) = torch.autograd.grad(learner.losses(batch)[0]["temperature_loss"], learner.temperature.log_value)
    assert float(slope) == pytest.approx(-(mean(log_probs) - 2))  # towards an entropy of minus the action's size


@pytest.mark.parametrize("recipe", ["td3_bc", "rebrac"])
@torch.no_grad()
def test_td3_bc_and_rebrac(recipe, monkeypatch):
    """Equations 3 and 5 of Fujimoto and Gu with alpha = 2.5; equations 3 and 4 of Tarasov et al."""
    monkeypatch.setattr(torch, "randn_like", lambda like: SMOOTHING.expand_as(like))
    (learner, batch), is_rebrac = learner_and_batch(recipe), recipe == "rebrac"
    td, values, errors = [], [], []
    for state, action, reward, successor, done, following in transitions():
        noise = (0.2 * SMOOTHING).clamp(-0.5, 0.5)
        next_action = (gaussian(learner, learner.target_actor, successor).loc.tanh() + noise).clamp(-1, 1)
        later = q_values(learner, learner.target, successor, next_action, is_rebrac).min()
        if is_rebrac and following is not None:
            later -= 0.01 * (next_action - following).square().sum()
        td.append(
            (q_values(learner, learner.critic, state, action, is_rebrac) - reward - 0.99 * (not done) * later) ** 2
        )
        own = gaussian(learner, learner.actor, state).loc.tanh()
        both = q_values(learner, learner.critic, state, own, is_rebrac)
        values.append(both.min() if is_rebrac else both[0])
        errors.append(0.001 * (own - action).square().sum() if is_rebrac else (own - action).square().mean())
    assert losses_of(learner, batch) == pytest.approx({"td_loss": mean(td)}, rel=1e-6)  # the actor waits for a turn
    learner.updates_made = 1
    factor = (1 if is_rebrac else 2.5) / mean([it.abs() for it in values])
    expected = {"td_loss": mean(td), "actor_loss": -factor * mean(values), "imitation_loss": mean(errors)}
    assert losses_of(learner, batch) == pytest.approx(expected, rel=1e-6)


@torch.no_grad()
def test_iql():
    """Equations 5 to 7 of Kostrikov et al., with an expectile of 0.7, beta = 3 and weights of at most 100."""
    learner, batch = learner_and_batch("iql")
    returns = [part.sum() for part in np.split(EPISODES.rewards, np.cumsum(EPISODES.lengths)[:-1])]
    learner.value[-1].weight.mul_(200)  # so that advantages have both signs, and some weights reach their cap
    learner.value[-1].bias.sub_(learner.value(standardized(learner, batch.observations[:, 0])).median())
    td, value, actor, weights, stds = [], [], [], [], set()
    for state, action, reward, successor, done, _ in transitions():
        now, later = (learner.value(standardized(learner, it))[0] for it in (state, successor))
        target = reward * 1000 / (max(returns) - min(returns)) + 0.99 * (not done) * later
        td.append((q_values(learner, learner.critic, state, action) - target) ** 2)
        advantage = q_values(learner, learner.target, state, action).min() - now
        value.append(abs(0.7 - float(advantage < 0)) * advantage**2)
        normal = gaussian(learner, learner.actor, state)
        weights.append(min(math.exp(3 * advantage), 100))
        actor.append(-weights[-1] * Normal(normal.loc.tanh(), normal.scale).log_prob(action).sum())
        stds.add(tuple(normal.scale.tolist()))
    assert len(stds) == 1 and min(weights) < 1 and max(weights) == 100
    expected = {"td_loss": mean(td), "value_loss": mean(value), "imitation_loss": mean(actor)}
    assert losses_of(learner, batch) == pytest.approx(expected, rel=1e-6)


def test_td3s_actor_and_targets_move_at_every_second_update():
    with torch.no_grad():
        learner, batch = learner_and_batch("td3_bc")
    names = ("critic", "actor", "target", "target_actor")
    for moving in (["critic"], list(names)) * 2:
        before = {name: next(getattr(learner, name).parameters()).clone() for name in names}
        learner.update(batch)
        after = {name: next(getattr(learner, name).parameters()) for name in names}
        assert [name for name in names if not torch.equal(before[name], after[name])] == moving
    assert_close(after["target_actor"], 0.995 * before["target_actor"] + 0.005 * after["actor"])


def test_iqls_actor_follows_torchs_cosine_schedule_and_keeps_one_standard_deviation():
    with torch.no_grad():
        learner, batch = learner_and_batch("iql", "train.steps=5")
    reference = torch.optim.SGD([torch.zeros(1)], lr=3e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(reference, 5)
    for _ in range(5):
        learner.update(batch), reference.step(), schedule.step()
        rates = [group["lr"] for group in learner.optimizer.param_groups]
        assert rates[:2] == pytest.approx(2 * schedule.get_last_lr()) and set(rates[2:]) == {3e-4}
    assert learner.actor(batch)[..., 2:].flatten(0, 1).unique(dim=0).shape == (1, 2)


@pytest.mark.parametrize(
    ("recipe", "widths", "rows"), [("cql", 3, 256), ("td3_bc", 2, 256), ("iql", 2, 256), ("rebrac", 3, 1024)]
)
def test_a_recipe_has_its_papers_sizes_and_as_many_steps_in_a_batch_with_a_memory(recipe, widths, rows, rrl_command):
    for options, layout in (([], ("mlp", 0, rows, 1, 0)), (["model=lstm"], ("lstm", 1, rows // 8, 8, 8))):
        printed = rrl_command("train", f"recipe={recipe}", "env=halfcheetah-medium-v2", *options, "--cfg", "job")[1]
        model, train = (yaml.safe_load(printed)[name] for name in ("model", "train"))
        assert (model["name"], model["num_layers"], train["batch_size"], train["seq_len"], train["burn_in"]) == layout
        assert (model["head_sizes"], train["precision"], train["steps"]) == ([256] * widths, "float32", 10**6)


@pytest.mark.parametrize("model", ["mlp", "lstm"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_takes_overrides_and_resumes_exactly_from_an_odd_update(recipe, model, rrl_command):
    options = [f"recipe={recipe}", f"model={model}", "algo.gamma=0.9", *["algo.decay_steps=20"] * (recipe == "iql")]
    run = rrl.train(pendulum(*options, "train.steps=3"))
    assert rrl_command("resume", f"run={run}", "train.steps=16")[0] == 0
    assert_same_training(run, rrl.train(pendulum(*options, "train.steps=16")))
    assert config_of(run)["algo"]["gamma"] == 0.9
    assert {"td_loss", "actor_loss" if recipe == "cql" else "imitation_loss"} <= set(metrics_of(run)[-1])


def test_iqls_schedule_cannot_be_outrun_and_fine_tuning_keeps_its_rewards_units(rrl_command):
    run = rrl.train(pendulum("recipe=iql"))
    status, _, err = rrl_command("resume", f"run={run}", "train.steps=5")
    assert status == 2 and "stops learning after algo.decay_steps=4" in err
    tuned = rrl.train(["algo=sac", f"train.init_from={run}", "train.env_steps=8", "eval.episodes=0", "device=cpu"])
    assert config_of(tuned)["algo"]["return_range"] == 1000
    assert metrics_of(tuned)[-1]["td_loss"] == pytest.approx(metrics_of(run)[-1]["td_loss"], rel=0.7)


def test_a_learner_of_a_sweep_gives_a_recipe_its_memory():
    assert Composer().compose({"recipe": "cql", "learner": "gru"})["model"]["name"] == "gru"

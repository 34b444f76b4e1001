"""Tiny tasks that a right learner solves in seconds, from a file to a policy."""

import gymnasium as gym
import numpy as np
import pytest

import rrl
from helpers import MODELS, SEED, as_rows, play, record, result_of, slow, write_hdf5

pytestmark = pytest.mark.learning
FAST = ["model.hidden_size=24", "model.head_sizes=[32]", "algo.critic_lr=0.005", "device=cpu", f"seed={SEED}"]
FAST += ["eval.num_envs=50"]
CONTINUOUS_FAST = [*FAST, "algo.actor_lr=0.005", "algo.num_repeat_actions=2"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("task", ["Cue", slow("ContinuousCue")])
def test_only_a_memory_recalls_a_cue_from_five_steps_back(task, model):
    env_id = f"toy_envs:{task}-v0"
    options = [*(FAST if task == "Cue" else CONTINUOUS_FAST), "train.steps=400", "train.seq_len=3", "train.burn_in=5"]
    run = rrl.train(
        [f"env.id={env_id}", f"env.dataset={record(env_id, 300)}", f"model={model}", "eval.episodes=200", *options]
    )
    success = result_of(run)["return_mean"]
    assert 0.38 < success < 0.62 if model == "mlp" else success > 0.9


def informed_play(env_id, right):
    """A behaviour that remembers the cue, and gives the right answer that often."""
    rng, cues = np.random.default_rng(0), []

    def act(seen):
        cues.extend([seen[0] > 0] if seen[0] else [])
        answer = cues[-1] == (rng.random() < right) if seen[1] else rng.random() < 0.5
        return np.array([1.6 * answer - 0.8], np.float32) if "Continuous" in env_id else int(answer)

    return record(env_id, 300, act=act)


@pytest.mark.parametrize("model", ["lstm", slow("mlp")])
@pytest.mark.parametrize(
    ("algo", "task", "right"),
    [("bc", "Cue", 1), ("bc", "ContinuousCue", 1), ("iql", "ContinuousCue", 0.3), ("td3_bc", "ContinuousCue", 0.3)],
)
def test_cloning_copies_the_cue_and_the_others_overrule_a_mostly_wrong_behaviour(algo, task, right, model):
    env_id = f"toy_envs:{task}-v0"
    options = [*(it for it in FAST if algo != "bc" or "critic" not in it), "algo.actor_lr=0.005", "train.steps=400"]
    options += [f"env.id={env_id}", f"env.dataset={informed_play(env_id, right)}", "train.seq_len=6", "train.burn_in=5"]
    success = result_of(rrl.train([f"algo={algo}", f"model={model}", "eval.episodes=200", *options]))["return_mean"]
    assert 0.38 < success < 0.62 if model == "mlp" else success > 0.9


def bandit(*options, **changes):
    path = write_hdf5("bandit.h5", **as_rows(play(gym.make("toy_envs:Setpoint-v0"), 1000)) | changes)
    slices = ["train.seq_len=1", "train.burn_in=0", "train.batch_size=128"]
    policy = rrl.load_policy(rrl.train([f"env.dataset={path}", *slices, *options]))
    return policy.act(np.random.default_rng(0).normal(size=(50, 2)), policy.initial_carry(50))[0]


def test_continuous_actions_come_back_in_the_users_units():
    actions = bandit(*CONTINUOUS_FAST, "train.steps=400")
    assert actions.shape == (50, 1) and np.abs(actions - 420).mean() < 10


@pytest.mark.parametrize("labels", [[0, 2, 3], ["hold", "öffnen", "close"]], ids=["gapped", "text"])
def test_labels_come_back_as_typed(labels):
    choices = np.arange(1000) % 3
    # The frames are pure noise, which a strong penalty, being a cloning loss, would start to memorise.
    options = [*FAST, "train.steps=60", "algo.penalty_weight=0.1"]
    actions = bandit(*options, actions=[labels[i] for i in choices], rewards=choices == 1)
    assert actions.tolist() == [labels[1]] * 50


ONLINE = ["online.warmup=600", "train.seq_len=6", "train.burn_in=5", "eval.episodes=200", "env.num_envs=8"]
# SAC's critic must learn the product of the cue and the action. With one hidden layer and few answers in a batch,
# that takes anywhere from 25 to over 300 updates.
SAC = ["algo.actor_lr=0.005", "algo.critic_lr=0.01", "model.head_sizes=[32,32]", "train.batch_size=96"]
SAC += ["algo.reward_scale=1"]


@pytest.mark.parametrize("model", [it if it == "lstm" else slow(it) for it in MODELS])
@pytest.mark.parametrize(("algo", "task"), [("dqn", "Cue"), ("sac", "ContinuousCue")])
def test_online_too_only_a_memory_recalls_the_cue(algo, task, model):
    options = [*FAST, *ONLINE, "train.steps=250", *SAC * (algo == "sac")]
    success = result_of(rrl.train([f"algo={algo}", f"env.id=toy_envs:{task}-v0", f"model={model}", *options]))
    assert 0.38 < success["return_mean"] < 0.62 if model == "mlp" else success["return_mean"] > 0.9


@pytest.mark.slow
def test_a_cue_in_an_earlier_image_is_learned_online_and_again_from_the_recording(rrl_command):
    task = ["env.id=toy_envs:PictureCue-v0", *FAST, "train.seq_len=6", "train.burn_in=5", "train.batch_size=16"]
    task += ["train.steps=700", "algo.critic_lr=0.001"]
    run = rrl.train(["algo=dqn", *task, "eval.episodes=200"])
    assert rrl_command("collect", f"run={run}", "dataset=me/picture-v0", "episodes=1000", "noise=0.6")[0] == 0
    offline = result_of(rrl.train(["algo=cql", *task, "env.dataset=me/picture-v0", "eval.episodes=200"]))
    assert result_of(run)["return_mean"] > 0.9 and offline["return_mean"] > 0.9 > offline["dataset"]["return_mean"]


@pytest.mark.parametrize("dials", [2, 6], ids=["joint", "branched"])
def test_dqn_sets_every_dial_of_a_multi_discrete_action(dials):
    options = [*FAST, "train.seq_len=1", "train.burn_in=0", "train.steps=150", "online.warmup=300"]
    run = rrl.train(["algo=dqn", "env.id=toy_envs:Lock-v0", f"env.kwargs.dials={dials}", *options])
    assert result_of(run)["return_mean"] == 1


@pytest.mark.slow
def test_sac_learns_from_a_file_too():
    assert np.abs(bandit("algo=sac", *FAST, "algo.actor_lr=0.005", "train.steps=500") - 420).mean() < 15

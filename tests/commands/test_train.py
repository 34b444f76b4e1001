import json
import shlex
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import yaml
from PIL import Image

import rrl
from helpers import QUICK, metrics_of, pendulum, play, python, record, result_of, write_minari
from rrl.commands.job.summary import is_far_below_data
from rrl.config.compose import Composer
from rrl.data.sources import d4rl
from rrl.data.sources.generate import RECIPES
from rrl.registry import choices

MEMORY_PRESETS = [name for name in choices("env") if name.startswith(("popgym-", "minigrid-"))]
MUJOCO = ("halfcheetah", "hopper", "walker2d")
WHOLE = "env.kwargs.max_episode_steps=200"  # as long as the recorded episodes, so that returns can be compared
PLANTS = ["building", "dmsd", "industrial-bad", "industrial-mediocre"]  # their data is checked with their simulators


def saved_config(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def printed_config(rrl_command, *arguments):
    status, out, err = rrl_command("train", *arguments)
    assert status == 0, err
    return yaml.safe_load(out)


def test_help_lists_commands_and_presets_without_importing_torch():
    done = python("-c", "import sys, rrl.cli; rrl.cli.main(['--help']); assert 'torch' not in sys.modules")
    assert done.returncode == 0, done.stderr
    assert all(word in done.stdout for word in ["rrl train", "rrl resume", "rrl eval", "Examples", *choices("env")])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "env=dmsd", "train.stepz=3"], "There is no key train.stepz. Did you mean train.steps?"),
        (["train", "critic_lr=1"], "Did you mean algo.critic_lr?"),
        (["report", "runs=."], "There are no runs"),
    ],
)
def test_a_mistyped_key_and_a_report_need_no_torch(arguments, message):
    done = python("-c", f"import sys, rrl.cli; rrl.cli.main({arguments}); assert 'torch' not in sys.modules")
    assert done.returncode == 0 and message in done.stderr, done.stderr


@pytest.mark.draws
def test_a_run_writes_its_whole_folder_and_ends_with_what_to_do_next(rrl_command):
    status, out, err = rrl_command("train", *pendulum("out=run", "env.observe=[0,1]", "eval.every=2", WHOLE))
    assert status == 0 and "state_shape  [2]" in err and "return=" in err
    files = {"config.yaml", "metrics.jsonl", "result.json", "policy.pt", "best.pt", "checkpoint.pt", "curves.png"}
    assert {file.name for file in Path("run").glob("[!.]*")} == files
    result = result_of("run")
    assert (result["status"], result["steps"], result["device"]) == ("finished", 4, "cpu")
    assert (result["dataset"]["episodes"], result["dataset"]["steps"]) == (2, 400)
    assert {"rrl", "torch"} <= set(result["versions"])
    assert [row["step"] for row in metrics_of("run") if "return_mean" in row] == [2, 4]
    assert saved_config("run")["model"]["state_shape"] == [2]
    assert Image.open("run/curves.png").width > 500
    for text in (f"{result['return_mean']:.2f}", f"{result['dataset']['return_mean']:.2f}", "curves.png", "rrl eval"):
        assert text in out


def test_eval_repeats_the_runs_result_as_one_json_object(rrl_command):
    run = rrl.train(pendulum())
    report = json.loads(rrl_command("eval", f"run={run}", "json=true")[1])
    assert report["return_mean"] == result_of(run)["return_mean"] == np.mean(report["returns"])
    assert report["return_std"] == np.std(report["returns"]) and report["normalized_score"] is None
    more = json.loads(rrl_command("eval", f"run={run}/best.pt", "json=true", "eval.episodes=3", "eval.num_envs=1")[1])
    assert more["returns"][:2] == report["returns"] and len(more["returns"]) == 3
    assert json.loads(rrl_command("eval", f"run={run}", "json=true", "seed=5")[1])["returns"] != report["returns"]


@pytest.mark.draws
def test_with_no_simulator_it_trains_and_can_be_evaluated_later(rrl_command):
    record("CartPole-v1")
    status, out, err = rrl_command("train", "env.dataset=data.hdf5", "out=run", *QUICK)
    assert status == 0 and "Evaluation is off" in err and "not evaluated" in out
    assert result_of("run")["return_mean"] is None and not Path("run/best.pt").exists()
    assert "Add env.id" in rrl_command("eval", "run=run")[2]
    assert "2 episodes of CartPole-v1" in rrl_command("eval", "run=run", "env.id=CartPole-v1")[1]
    assert "(4,), but the simulator's have shape (3,)" in rrl_command("eval", "run=run", "env.id=Pendulum-v1")[2]


@pytest.mark.parametrize("references", [{"ref_min_score": 0, "ref_max_score": 200}, {}])
def test_every_output_gives_the_score_with_its_scale_or_none_does(references, rrl_command):
    env = gym.make("toy_envs:Steady-v0")  # each episode returns 100
    write_minari("me/steady-v0", env, play(env, 2), references)
    trained = rrl_command("train", "env.dataset=me/steady-v0", "env.id=toy_envs:Steady-v0", "out=run", *QUICK)[1]
    report = json.loads(rrl_command("eval", "run=run", "json=true")[1])  # though this simulator prints
    for output in (result_of("run"), report, metrics_of("run")[-1]):
        assert (output["return_mean"], output.get("normalized_score")) == (100, 50 if references else None)
    for text in (trained, rrl_command("eval", "run=run")[1]):
        assert ("50.0 on the references of me/steady-v0 (0 is 0, 100 is 200)" in text) == bool(references)
        assert ("normalised" in text) == bool(references)
    scale = {"name": "the references of me/steady-v0", "low": 0, "high": 200} if references else None
    assert "normalised" not in rrl_command("eval", "run=run", "env.id=toy_envs:Uneven-v0")[1]
    assert report["score_scale"] == result_of("run")["score_scale"] == scale


@pytest.mark.parametrize("name", ["my runs, lr=0.1 (é)", 'it\'s "[x]" $HOME {y}: #1', "123"])
def test_a_printed_command_can_be_pasted_back(name, rrl_command):
    data = record("Pendulum-v1", path=f"{name}.h5")
    out = rrl_command("train", *QUICK, "env.id=Pendulum-v1", f"env.dataset={data.name}", f"out={name}")[1]
    assert saved_config(name)["env"]["dataset"] == str(data)
    evaluate = shlex.split(out.splitlines()[-1].removeprefix("next"))
    assert evaluate[:3] == ["rrl", "eval", f"run={Path(name).absolute()}"]
    assert rrl_command(*evaluate[1:3])[0] == 0
    refusal = rrl_command("train", *pendulum(f"out={name}"))[2]
    assert rrl_command(*shlex.split(refusal.split("continue it: rrl")[1]), "train.steps=6")[0] == 0
    assert result_of(name)["steps"] == 6


def test_eval_can_clear_the_simulators_arguments_and_warns_of_other_action_units(rrl_command):
    record("Pendulum-v1", actions=np.linspace(-200, 200, 400))
    run = rrl.train([*QUICK, "env.dataset=data.hdf5", "env.kwargs.unknown=1", "train.steps=1e1"])
    status, _, err = rrl_command("eval", f"run={run}", "env.id=Pendulum-v1", "env.kwargs={}")
    assert status == 0 and "from -200 to 200, can lie outside" in err


def test_runs_started_together_get_their_own_folders(monkeypatch):
    monkeypatch.setattr("rrl.runs.folder.time.strftime", lambda *given: "one-second")
    assert rrl.train(pendulum()) != rrl.train(pendulum())


def test_a_stack_of_frames_is_one_frame():
    given = [*QUICK, "env.id=toy_envs:Stacked-v0", f"env.dataset={record('toy_envs:Stacked-v0')}", "train.seq_len=4"]
    run = rrl.train([*given, "env.observe=[0,1]", "model.state_shape=[4,2]"])
    assert result_of(run)["episodes"] == 2
    policy = rrl.load_policy(run)
    assert policy.act(np.zeros((4, 4, 3)), policy.initial_carry(4))[0].shape == (4, 1)


def test_a_policy_far_below_its_data_is_warned_of(rrl_command):
    record("Pendulum-v1", rewards=np.full(400, -0.5))
    err = rrl_command("train", *pendulum("model=mlp", WHOLE))[2]
    assert "far below the data's, -100" in err and "model=lstm" in err and "algo.imitation" in err
    record("Pendulum-v1", rewards=np.full(400, -50.0))
    assert "far below" not in rrl_command("train", *pendulum(WHOLE))[2]


@pytest.mark.parametrize(
    ("mean", "std", "data", "expected"),
    [(3500, 100, 5600, True), (5300, 10, 5600, False), (-1100, 200, -640, True), (-190, 90, -150, False)],
)
def test_what_counts_as_is_far_below_data(mean, std, data, expected):
    result = {"return_mean": mean, "return_std": std, "episodes": 10, "dataset": {"return_mean": data}}
    assert is_far_below_data(result) == expected


def test_the_presets_are_the_promised_ones():
    minari_sets = {f"{task}-{kind}" for task in MUJOCO for kind in ("simple", "medium", "expert")}
    d4rl_sets = {f"{task}-medium{kind}-v2" for task in MUJOCO for kind in ("", "-replay", "-expert")}
    assert set(choices("env")) >= minari_sets | d4rl_sets | {"pendulum-mixed", "cartpole-mixed", *PLANTS}


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("preset", [name for name in choices("env") if name not in (*MEMORY_PRESETS, *PLANTS, "tmaze")])
def test_each_preset_names_its_own_data_and_splits_its_simulators_observation(preset, rrl_command):
    env = printed_config(rrl_command, f"env={preset}", "--cfg", "job")["env"]
    task, _, kind = preset.partition("-")
    from_d4rl = preset.endswith("-v2")
    owner = "mujoco" if task in MUJOCO and not kind.endswith("-local") else "rrl"
    assert env["dataset"] == (preset if from_d4rl else f"{owner}/{task}/{kind}-v0" if kind else None)
    assert env["id"].lower().startswith(task) and env["d4rl_scale"] == (task if from_d4rl else None)
    simulator, sets = gym.make(env["id"]), env["observe_sets"]
    observation, _ = simulator.reset(seed=0)
    assert sorted(sets["positions"] + sets["velocities"]) == list(range(len(observation)))
    if task in MUJOCO:
        assert observation[sets["positions"]].tolist() == simulator.unwrapped.data.qpos[1:].tolist()


@pytest.mark.parametrize("preset", [name for name in MEMORY_PRESETS if name.endswith("-random")])
def test_each_offline_popgym_preset_generates_random_play_of_its_own_task(preset, monkeypatch):
    name = preset.removeprefix("popgym-").removesuffix("-random")
    dataset_id = f"rrl/popgym/{name}-random-v0"
    monkeypatch.setitem(RECIPES, dataset_id, RECIPES[dataset_id]._replace(episodes=4))
    result = result_of(rrl.train([*QUICK, f"env={preset}", "train.seq_len=episode"]))
    assert result["dataset"]["id"] == dataset_id and name.replace("-", "") in result["env_id"].lower()
    env, actions = gym.make(result["env_id"]), set()
    for seed, episode in enumerate(minari.load_dataset(dataset_id)):  # the simulator repeats it, step for step
        frames, rewards = [np.copy(env.reset(seed=seed)[0])], []
        for action in episode.actions:
            frame, reward, *_ = env.step(action)
            frames, rewards = [*frames, np.copy(frame)], [*rewards, reward]
        assert np.allclose(frames, episode.observations) and np.allclose(rewards, episode.rewards)
        actions |= set(episode.actions)
    assert len(actions) > 0.8 * env.action_space.n


@pytest.mark.parametrize("preset", [name for name in MEMORY_PRESETS if not name.endswith("-random")])
def test_each_memory_preset_trains_and_records(preset, rrl_command):
    algo = "sac" if "pendulum" in preset else "dqn"
    run = rrl.train([*QUICK, f"algo={algo}", f"env={preset}", "online.warmup=8", "env.kwargs.max_episode_steps=9"])
    assert preset.split("-", 1)[1].replace("-", "") in result_of(run)["env_id"].lower()
    assert rrl_command("collect", f"run={run}", "dataset=me/a-v0", "episodes=1")[0] == 0
    assert rrl_command("train", *QUICK, f"env={preset}", "env.dataset=me/a-v0", "eval.episodes=0")[0] == 0


def test_overriding_a_presets_data_keeps_the_rest_and_skips_its_download():
    run = rrl.train([*QUICK, "env=pendulum-mixed", "env.observe=positions", f"env.dataset={record('Pendulum-v1')}"])
    assert saved_config(run)["model"]["state_shape"] == [2] and result_of(run)["env_id"] == "Pendulum-v1"
    assert not Path("minari").exists()


def test_sizes_follow_the_task_unless_given():
    def model_for(width, *overrides):
        record("Pendulum-v1", observations=np.random.default_rng(0).normal(size=(400, width)))
        return saved_config(rrl.train(["env.dataset=data.hdf5", "train.steps=1", *overrides]))["model"]

    assert (
        model_for(3)["head_sizes"] < model_for(17)["head_sizes"]
        and model_for(3)["hidden_size"] < model_for(80)["hidden_size"]
    )
    assert model_for(17, "model.hidden_size=5")["hidden_size"] == 5


def test_a_users_configs_are_found_checked_and_win_over_built_ins(rrl_command):
    for name, text in {
        "env/plant": "id: Pendulum-v1\ndataset: plant.h5\nkwargs: {g: 5}",
        "env/pendulum-mixed": "dataset: mine.h5",
        "algo/careful": "defaults: [cql, _self_]\npenalty_weight: 9",
        "algo/typo": "defaults: [cql, _self_]\npenalty_wieght: 9",
        "experiment/long": "# @package _global_\ntrain: {seq_len: 64}",
    }.items():
        Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
        Path("mine", f"{name}.yaml").write_text(text)
    flags = ["--config-dir", "mine", "--cfg", "job"]
    config = printed_config(rrl_command, "env=plant", *flags, "algo=careful", "+experiment=long", "env.kwargs.x=1")
    assert (config["env"]["dataset"], config["env"]["kwargs"]) == ("plant.h5", {"g": 5, "x": 1})
    assert (config["algo"]["penalty_weight"], config["algo"]["reward_scale"], config["train"]["seq_len"]) == (
        9,
        0.3,
        64,
    )
    assert printed_config(rrl_command, "env=pendulum-mixed", *flags)["env"]["dataset"] == "mine.h5"
    assert "Did you mean algo.penalty_weight?" in rrl_command("train", "algo=typo", *flags)[2]


@pytest.mark.parametrize("options", [[], ["algo=td3_bc", "model=gru", "env.observe=[0,1]"], ["recipe=iql"]])
def test_the_printed_config_is_the_one_that_a_run_uses(options, rrl_command):
    task = ["env.id=Pendulum-v1", f"env.dataset={record('Pendulum-v1')}", "train.steps=1", "eval.episodes=0", *options]
    printed = printed_config(rrl_command, *task, "--cfg", "job")
    assert not Path("runs").exists() and printed | {"out": 0} == saved_config(rrl.train(task)) | {"out": 0}


@pytest.mark.parametrize("preset", ["halfcheetah-medium", "halfcheetah-expert-v2"])
def test_the_config_of_a_public_set_is_printed_whole_with_no_download(preset, rrl_command):
    Path("d4rl").mkdir()
    Path("d4rl/halfcheetah_expert-v2.hdf5").write_text("truncated")
    printed = printed_config(rrl_command, f"env={preset}", "--cfg", "job")
    assert printed["train"]["steps"] > 10_000 and printed["model"]["state_shape"] == [17]
    assert len(list(Path().rglob("*.hdf5*"))) == 1


def test_every_d4rl_name_is_a_preset_for_that_set():
    for name, robot in d4rl.TASK_OF.items():
        env = Composer().compose({"env": name})["env"]
        assert (env["dataset"], env["d4rl_scale"], env["id"].lower()) == (name, robot, f"{robot}-v4")


def test_dqn_and_fine_tuning_have_their_own_rates():
    online = saved_config(rrl.train([*QUICK, "algo=dqn", "env=cartpole", "online.warmup=8"]))
    source = rrl.train(pendulum())
    tuned = saved_config(rrl.train([f"train.init_from={source}", "train.env_steps=8", "eval.episodes=0"]))
    assert online["algo"]["critic_lr"] == 1e-3
    assert (saved_config(source)["algo"]["actor_lr"], tuned["algo"]["actor_lr"]) == pytest.approx((3e-3, 1e-4))

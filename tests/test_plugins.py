"""Algorithms, memories and readers from outside rrl, with the example package as the plug-in."""

import re
import shutil
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
import yaml

import rrl
from helpers import QUICK, ROOT, SEED, assert_same_training, config_of, jobs_of, pendulum, result_of, write_sqlite
from rrl import plugin
from rrl.nn.actors.mixture import Mixture
from rrl.registry import ACTORS, ALGORITHMS, MEMORIES, READERS

EXAMPLE = ROOT / "examples" / "plugin"
BOTH = "plugins=[rrl_example.awr,rrl_example.leaky]"


def forget_plugins():
    """As a new process would start."""
    for name in [name for name in sys.modules if name.startswith(("rrl_example", "my_"))]:
        del sys.modules[name]
    for registry in (ACTORS, ALGORITHMS, MEMORIES, READERS):
        vars(registry).pop("installed", None)
        for name in [name for name, module in registry.modules.items() if not module.startswith("rrl.")]:
            del registry.entries[name], registry.modules[name]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    forget_plugins()
    yield
    forget_plugins()


@pytest.fixture
def installed(monkeypatch):
    """The metadata that pip would write from the example's pyproject.toml."""
    (folder := Path("site/rrl_example-0.1.0.dist-info")).mkdir(parents=True)
    groups = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [line for group, points in groups.items() for line in (f"[{group}]", *map(" = ".join, points.items()))]
    (folder / "entry_points.txt").write_text("\n".join(lines))
    (folder / "METADATA").write_text("Name: rrl-example\nVersion: 0.1.0\n")
    monkeypatch.syspath_prepend(Path("site").absolute())


def test_an_installed_package_trains_resumes_sweeps_and_exports(installed, rrl_command, inline_jobs):
    rows = write_sqlite("Pendulum-v1", 2)
    listed = rrl_command("--help")[1]
    assert "awr" in listed and "leaky" in listed and "rrl_example" not in sys.modules
    options = [*QUICK, "algo=awr", "model=leaky", "env.id=Pendulum-v1", "env.dataset=log.sqlite", "algo.actor_lr=0.1"]
    run = rrl.train([*options, "train.steps=2"])
    assert result_of(run)["dataset"]["return_mean"] == pytest.approx(rows["rewards"].sum() / 2)
    forget_plugins()
    assert rrl_command("resume", f"run={run}", "train.steps=4")[0] == 0
    jobs = jobs_of(rrl.train(["-m", *options, "model.slowest=16,4"]))
    assert [config_of(job)["model"]["slowest"] for job in jobs] == [16, 4]
    assert_same_training(run, jobs[0])
    forget_plugins()
    assert rrl.load_policy(run).initial_carry()["memory"].abs().max() > 0.01  # which the export's check has to match
    assert rrl.export(run).exists() and "rrl_example.awr" not in sys.modules


@pytest.mark.learning
def test_the_example_recalls_a_cue_that_its_random_data_does_not_use(installed):
    write_sqlite("toy_envs:ContinuousCue-v0", 300)
    settings = {"algo": "awr", "model": "leaky", "env.id": "toy_envs:ContinuousCue-v0", "env.dataset": "log.sqlite"}
    settings |= {"model": "leaky", "model.hidden_size": 16, "model.head_sizes": [32], "algo.critic_lr": 0.005}
    run = rrl.train(settings | {"train.seq_len": "episode", "train.batch_size": 64, "train.steps": 200, "seed": SEED})
    assert result_of(run)["return_mean"] > 0.9


@pytest.mark.learning
def test_the_manuals_awac_recalls_that_cue_too(installed):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)
    Path("my_awac.py").write_text(code)
    write_sqlite("toy_envs:ContinuousCue-v0", 300)
    settings = {"plugins": ["my_awac"], "algo": "awac", "env.id": "toy_envs:ContinuousCue-v0", "seed": SEED}
    settings |= {
        "env.dataset": "log.sqlite",
        "model.hidden_size": 16,
        "model.head_sizes": [32],
        "algo.critic_lr": 0.005,
    }
    run = rrl.train(settings | {"train.seq_len": "episode", "train.batch_size": 64, "train.steps": 400})
    assert result_of(run)["return_mean"] > 0.8


def test_the_example_algorithm_is_short():
    assert len((EXAMPLE / "rrl_example" / "awr.py").read_text().splitlines()) < 80


def test_a_stored_file_names_its_missing_plugin_and_never_imports_it(rrl_command):
    run = rrl.train(pendulum("algo=awr", "model=leaky", BOTH))
    forget_plugins()
    with pytest.raises(ValueError, match=r"model=leaky .* not loaded: rrl_example\.leaky\."):
        rrl.load_policy(run / "policy.pt")
    commands = [["eval"], ["resume"], ["export"], ["collect", "dataset=me/a-v0"]]
    for arguments in [*([*it, f"run={run}"] for it in commands), ["train", f"train.init_from={run}"]]:
        status, _, err = rrl_command(*arguments)
        assert status == 2 and "rrl_example.leaky" in err and "plugins=" in err
    assert rrl_command("report", f"runs={run}")[0] == 0 and "rrl_example" not in sys.modules

    assert rrl_command("eval", f"run={run}", "plugins=[rrl_example.leaky]")[0] == 0  # acting needs no algorithm
    assert "algo=awr comes from a plug-in" in rrl_command("resume", f"run={run}")[2]
    assert rrl_command("resume", f"run={run}", "train.steps=6", BOTH)[0] == 0
    assert config_of(run)["plugins"] == ["rrl_example.awr", "rrl_example.leaky"]


def test_a_module_that_only_a_stored_config_names_is_not_run(rrl_command, monkeypatch):
    Path("my_trap.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    run = rrl.train(pendulum())
    (run / "config.yaml").write_text(yaml.safe_dump(config_of(run) | {"plugins": ["my_trap"]}))
    torch.save(torch.load(run / "policy.pt") | {"plugins": ["my_trap"]}, run / "policy.pt")
    rrl.load_policy(run)
    rrl.evaluate(run)
    rrl.train(pendulum(f"train.init_from={run}"))
    assert rrl_command("resume", f"run={run}", "train.steps=5")[0] == 0 and not Path("ran").exists()


def test_a_file_in_the_working_folder_is_a_plugin_with_checked_keys(rrl_command, inline_jobs):
    shutil.copy(EXAMPLE / "rrl_example" / "awr.py", "my_awr.py")
    status, out, _ = rrl_command("train", *pendulum("plugins=[my_awr]", "algo=awr"))
    assert status == 0 and "plugins='[my_awr]'" in out.splitlines()[-1]
    for argument, message in [("algo.beta=-1", "must be 0 or more"), ("algo.betta=1", "Did you mean algo.beta?")]:
        assert message in rrl_command("train", *pendulum("plugins=[my_awr]", "algo=awr", argument))[2]
    forget_plugins()
    (job,) = jobs_of(rrl.train(["-m", *pendulum("algo=glob(a*)", "plugins=[my_awr]")]))
    assert config_of(job)["algo"]["name"] == "awr"


def test_a_users_config_file_can_name_the_plugin_and_build_on_its_defaults(rrl_command):
    for name, text in {
        "site/a": "# @package _global_\nplugins: [rrl_example.awr]",
        "algo/b": "defaults: [awr, _self_]\nbeta: 7",
    }.items():
        Path("mine", name).parent.mkdir(parents=True)
        Path("mine", f"{name}.yaml").write_text(text)
    for arguments, beta in [(["site=a", "algo=awr"], 2), (["plugins=[rrl_example.awr]", "algo=b"], 7)]:
        forget_plugins()
        algo = yaml.safe_load(rrl_command("train", "--config-dir", "mine", "--cfg", "job", *arguments)[1])["algo"]
        assert (algo["name"], algo["beta"], algo["max_weight"]) == ("awr", beta, 20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plugins=[my_absent]"], "my_absent cannot be imported"),
        (["plugins=[my_clash.py]"], "without .py"),
        (["plugins={a:b}"], "list of module names"),
        (["plugins=[my_clash]"], "rrl.algos.cql already defines"),
        (["algo=awr"], "There is no algo=awr"),
        (["env.dataset=my_clash.py"], "plug-in that reads it"),
        (
            ["plugins=[rrl_example.sqlite]", "env.dataset=bad.sqlite"],
            "bad.sqlite cannot be read (file is not a database)",
        ),
    ],
)
def test_a_mistake(arguments, message, rrl_command):
    Path("my_clash.py").write_text((EXAMPLE / "rrl_example" / "awr.py").read_text().replace('"awr"', '"cql"'))
    Path("bad.sqlite").write_text("no database" * 20)
    status, _, err = rrl_command("train", *pendulum(*arguments))
    assert status == 2 and message in err


def test_a_learned_initial_carry_is_where_each_reset_returns_to():
    policy = rrl.load_policy(rrl.train(pendulum("model=leaky", BOTH, "algo.actor_lr=0.1")))
    frames = np.random.default_rng(0).normal(size=(2, 3))
    expected, carry = policy.act(frames[0], policy.initial_carry())
    assert policy.act(frames[0], policy.act(frames[1], carry)[1], first=True)[0] == expected
    assert policy.act(frames[0], policy.initial_carry() | {"memory": 0 * carry["memory"]})[0] != expected


def test_dropout_is_off_when_a_policy_acts():
    class Noisy(plugin.Memory):
        def __init__(self, input_size, config):
            super().__init__((1,), input_size)
            self.dropout = torch.nn.Dropout(0.5)

        def step(self, x, carry):
            return self.dropout(x), carry

    plugin.register_memory("noisy", Noisy)
    policy = rrl.load_policy(rrl.train(pendulum("model=noisy")))
    assert len({policy.act([1.0, 2.0, 3.0], policy.initial_carry())[0].item() for _ in range(8)}) == 1


def test_an_authors_mistake_is_named_before_training():
    from rrl_example.awr import AWR, AWRConfig

    @dataclass(frozen=True, kw_only=True)
    class Forgetful(AWRConfig):
        def auto(self, task, config):
            return {}

    @dataclass(frozen=True, kw_only=True)
    class WithLiteral(AWRConfig):
        kind: Literal["a", "b"] = "a"

    class OwnActor(AWR):
        def __init__(self, spec, scales, model, config):
            super().__init__(spec, scales, model, config)
            self.actor = type("Mine", (plugin.Actor,), {})(spec, model, scales)

    class Plain(AWR):
        pass

    cases = [(Forgetful, Plain, r"super\(\).auto"), (WithLiteral, Plain, "choices="), (AWRConfig, OwnActor, "subclass")]
    for config, learner, message in cases:
        ALGORITHMS.modules.pop("mine", None)
        plugin.register_algorithm("mine", config, continuous=learner)
        with pytest.raises(ValueError, match=message):
            rrl.train(pendulum("algo=mine", "out=run"))
        assert not Path("run").exists()


def test_a_notebooks_plugin_gets_advice_that_can_be_followed():
    from rrl_example.leaky import Leaky, LeakyConfig

    plugin.register_memory("mine", type("Mine", (Leaky,), {"__module__": "__main__"}), LeakyConfig)
    run = rrl.train(pendulum("model=mine"))
    with pytest.raises(ValueError, match="Move it to a module"):
        rrl.train(["-m", *pendulum("model=mine")])
    forget_plugins()
    with pytest.raises(ValueError, match="Run the notebook cell"):
        rrl.load_policy(run)


def plugin_learner(change):
    from rrl_example.awr import AWR, AWRConfig

    class Mine(AWR):
        traceable, made = True, []

        def __init__(self, spec, scales, model, config):
            super().__init__(spec, scales, model, config)
            change(self)
            self.average = plugin.frozen_copy(self.actor)
            self.made.append(self)

    ALGORITHMS.modules.pop("mine", None)
    plugin.register_algorithm("mine", AWRConfig, continuous=Mine)
    return Mine


def test_what_is_saved_is_what_was_trained():
    mine = plugin_learner(lambda learner: learner.actor.head.__setitem__(1, torch.nn.LeakyReLU(0.7)))
    run = rrl.train(pendulum("algo=mine"))
    features = torch.randn(9, (trained := mine.made[0].average).encoder.output_size)
    torch.testing.assert_close(rrl.load_policy(run).network().head(features), trained.head(features))
    plugin_learner(lambda learner: learner.actor.head.__setitem__(1, torch.nn.Dropout()))
    with pytest.raises(ValueError, match=r"head.1 is not what the model.* register_actor"):
        rrl.train(pendulum("algo=mine"))


def test_tracing_keeps_a_batch_norm_that_only_updates_its_statistics():
    def add_norm(learner):
        learner.norm, losses = torch.nn.BatchNorm1d(1), learner.losses
        learner.losses = lambda batch: (learner.norm(batch.rewards.reshape(-1, 1)), losses(batch))[1]

    mine = plugin_learner(add_norm)
    for trace in ("true", "false"):
        rrl.train(pendulum("algo=mine", "train.steps=20", f"train.trace={trace}"))
    torch.testing.assert_close(*(it.state_dict() for it in mine.made), atol=0, rtol=0)


def test_a_memory_with_complex_weights_trains_and_is_saved_whole():
    class Rotating(plugin.Memory):
        def __init__(self, input_size, config):
            super().__init__((4, 2), 4)
            self.layer, self.turn = torch.nn.Linear(input_size, 4), torch.nn.Parameter(torch.full((4,), 0.5 + 0.5j))

        def step(self, x, carry):
            state = torch.view_as_complex(carry.contiguous()) * self.turn + self.layer(x)
            return state.real, torch.view_as_real(state)

    plugin.register_memory("rotating", Rotating)
    run = rrl.train(pendulum("model=rotating"))
    turn = rrl.load_policy(run).network().encoder.memory.turn
    assert 0 < (turn.imag - 0.5).abs().min() < 0.1
    assert torch.equal(turn, torch.load(run / "checkpoint.pt")["learner"]["average.encoder.memory.turn"])


def test_an_edited_plugin_gets_new_jobs_and_its_results_are_not_pooled(rrl_command, inline_jobs):
    source = (EXAMPLE / "rrl_example" / "awr.py").read_text()
    for edit, seeds in (("", "0"), ("", "0"), ("\n# edited", "0,1")):
        forget_plugins()
        Path("my_awr.py").write_text(source + edit)
        sweep = rrl.train(["-m", *pendulum("plugins=[my_awr]", "algo=awr", f"seed={seeds}", "out=sweep")])
    assert len(jobs_of(sweep)) == 3
    out = rrl_command("report", "runs=sweep")[1]
    assert "1 of 1" in out and "2 of 2" in out


@pytest.mark.parametrize(
    "options", [["algo=dt"], ["algo=td3_bc", "model.actor=mixture"], ["algo=awr", "model.actor=flow"]], ids=str
)
def test_other_policies_resume_sweep_and_export(options, installed, rrl_command, inline_jobs):
    run = rrl.train(pendulum(*options, "train.steps=2"))
    forget_plugins()
    assert rrl_command("resume", f"run={run}", "train.steps=4")[0] == 0
    assert_same_training(run, jobs_of(rrl.train(["-m", *pendulum(*options, "seed=0,1")]))[0])
    assert rrl.export(run).exists()


def test_a_random_buffer_that_would_not_be_saved_is_refused():
    class Fourier(Mixture):
        def __init__(self, *given):
            super().__init__(*given)
            self.register_buffer("phases", torch.rand(3), persistent=False)

    plugin.register_actor("fourier", Fourier)
    with pytest.raises(ValueError, match=r"head\.phases is random"):
        rrl.train(pendulum("algo=bc", "model.actor=fourier"))


def test_an_actor_keeps_a_chunk_of_actions_in_the_carry():
    class Repeat(plugin.ActorHead):
        state_size = 2

        def __init__(self, feature_size, spec, model):
            super().__init__()
            self.layer = torch.nn.Linear(feature_size, 1)

        def forward(self, features):
            return self.layer(features).tanh()

        def act(self, output):
            return output

        def log_prob(self, output, actions):
            return -(output - actions).square().sum(-1)

        def step(self, output, state, sampled):
            action = torch.where(state[..., 1:] > 0, state[..., :1], output)
            return action, torch.cat([action, (state[..., 1:] + 1) % 3], -1)

    plugin.register_actor("repeat", Repeat)
    policy = rrl.load_policy(run := rrl.train(pendulum("algo=bc", "model.actor=repeat")))
    carry, actions = policy.initial_carry(), []
    for step, observation in enumerate(np.random.default_rng(0).normal(size=(7, 3))):
        action, carry = policy.act(observation, carry, first=step == 4)
        actions.append(action.item())
    assert (np.diff(actions) != 0).tolist() == [False, False, True, True, False, False] and rrl.export(run).exists()

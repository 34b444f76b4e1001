"""Whole commands on a stand-in for a GPU. A longer run must read no more values than a shorter one."""

import itertools
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import rrl
from fake_gpu import DEVICE, FakeGPU, MixedDevices
from helpers import CONTINUOUS, DISCRETE, MODELS, QUICK, build, pendulum, result_of
from logs import write_tank
from rrl.algos.bc import BC
from rrl.runtime import pick_device
from rrl.runtime.adam import Adam
from worlds import TASK, TINY, lagged_log

pytestmark = pytest.mark.usefixtures("no_world_pictures")
LEARNERS = [(CONTINUOUS, it) for it in ("cql", "td3_bc", "iql", "bc", "sac")] + [
    (DISCRETE, it) for it in ("cql", "iql", "bc", "dqn")
]


@pytest.fixture
def on_device(monkeypatch):
    """Runs a function with `device=auto` on the stand-in. Returns its result, and the reads by source line."""
    for command in ("fit", "compare", "evaluate", "train"):
        __import__(f"rrl.commands.{command}")
    for name, module in list(sys.modules.items()):
        if name.startswith("rrl.") and "pick_device" in vars(module):
            monkeypatch.setattr(module, "pick_device", lambda name: DEVICE if name == "auto" else pick_device(name))
    for module in ("deploy.policy", "world.stored"):  # this check uses the meta device itself
        monkeypatch.setattr(f"rrl.{module}.require_weights_fit", lambda *given: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)

    def run(function, *arguments, **options):
        with FakeGPU() as gpu:
            result = function(*arguments, **options)
        assert gpu.operations > 100
        return result, gpu.reads

    return run


def updated(spec, *options):
    with FakeGPU() as gpu:
        learner, replay = build(spec, *options, "train.seq_len=2", "train.burn_in=1", device=DEVICE)
        gpu.reads.clear()
        metrics = learner.update(replay.sample(3))
    assert not gpu.reads
    return metrics


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("spec", "algo"), LEARNERS)
def test_an_update_stays_on_the_device_and_reads_no_value(spec, algo, model):
    metrics = updated(spec, f"algo={algo}", f"model={model}")
    assert metrics and all(it.device == DEVICE and it.shape == () and not it.requires_grad for it in metrics.values())


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda batch: (batch.actions @ torch.ones(2, 1)).sum(), MixedDevices),
        (lambda batch: batch.rewards[torch.arange(2)].sum(), MixedDevices),
        (lambda batch: batch.rewards.sum().item(), AssertionError),
    ],
    ids=["a CPU constant", "a CPU index", "a read"],
)
def test_a_planted_fault_fails_the_check(fault, error, monkeypatch):
    losses = BC.losses
    monkeypatch.setattr(BC, "losses", lambda self, batch: (fault(batch), losses(self, batch))[1])
    with pytest.raises(error, match="CPU tensor" if error is MixedDevices else "test_devices.py"):
        updated(CONTINUOUS, "algo=bc")


@pytest.mark.parametrize("options", [["algo=cql"], ["algo=bc", "train.seq_len=episode", "model=mingru"]])
def test_a_run_on_a_raw_log_reads_only_at_log_points_and_resumes_on_the_cpu(options, on_device, rrl_command):
    task = [*QUICK, *options, f"env={write_tank()}", "device=auto", "eval.holdout=0.3", "train.burn_in=1"]
    task += ["train.seq_len=2"] * (len(options) == 1) or ["model.num_layers=1"]
    (run, short), (_, long) = (on_device(rrl.train, [*task, f"train.steps={steps}"]) for steps in (2, 4))
    assert short == long and result_of(run)["device"] == "meta"
    assert rrl_command("resume", f"run={run}", "train.steps=3", "device=cpu")[0] == 0


def test_fitting_a_world_and_simulating_read_only_at_log_points(on_device):
    data = {name: column[:320] for name, column in lagged_log(8).items()}
    data |= {"timeouts": torch.arange(320).numpy() % 8 == 7, "observations": data["observations"] ** 3}
    task = TASK | TINY | {"device": "auto", "algo.clone_steps": 1, "env.reward": None, "algo.caution": 0}
    task |= {"env.constraints.low": "next(obs[0]) <= 1", "train.seq_len": 2, "train.burn_in": 1, "env.limits.rate": 4}
    reads = [on_device(rrl.train, task | {"world.steps": 2 * it, "train.steps": it + 2}, data=data)[1] for it in (1, 2)]
    assert reads[0] == reads[1]


@pytest.mark.slow
def test_comparing_reads_no_value_along_a_stretch_and_gives_the_cpus_result(on_device):
    reads = []
    for length in (6, 7):
        data = lagged_log(4) | {"timeouts": torch.arange(160).numpy() % length == length - 1}
        run = rrl.train(TASK | {"algo": "bc", "train.steps": 1}, data=data)
        found, counted = on_device(rrl.compare, run, {"world.steps": 1, "out": f"out{length}"})
        reads.append(counted)
    on_cpu = rrl.compare(run, {"world.steps": 1, "device": "cpu"})
    assert reads[0] == reads[1]
    assert found["policies"][0]["gain"] == pytest.approx(on_cpu["policies"][0]["gain"], abs=1e-4)


def test_fitted_q_evaluation_reads_only_its_readings(on_device, monkeypatch):
    monkeypatch.setattr("rrl.evaluation.fqe.estimate.FQE_READINGS", 3)
    monkeypatch.setattr("rrl.config.schema.FQE_READINGS", 3)
    monkeypatch.setattr("rrl.evaluation.fqe.evaluator.SLICE", 2)
    run = rrl.train(pendulum("algo=bc", "train.seq_len=2", "train.burn_in=1", "algo.gamma=0.9"))
    short, long = (on_device(rrl.evaluate, run, {"eval.method": "fqe", "eval.updates": it})[1] for it in (3, 5))
    assert short == long


def test_adam_equals_torchs_reads_its_state_and_asks_no_gpu(monkeypatch):
    def step(optimizer, weight):
        weight.grad = weight.detach().sin()
        optimizer.step()

    ours, theirs = torch.arange(5.0).requires_grad_(), torch.arange(5.0).requires_grad_()
    reference, optimizer = torch.optim.AdamW([theirs], lr=0.1, weight_decay=0.02), Adam([([ours], 1.0)], 0.02)
    step(reference, theirs)
    ours.data.copy_(theirs)
    optimizer.load_state_dict(reference.state_dict())
    for _ in range(3):
        step(reference, theirs)
    for module, name in itertools.product((torch.accelerator, torch.cuda), ("current_stream", "is_available")):
        monkeypatch.setattr(module, name, lambda *given: pytest.fail("a GPU was asked"))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **given: torch.device("cuda"))
    for _ in range(3):
        step(optimizer, ours)
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("capability", "built", "usable"),
    [
        ((7, 0), ["sm_75", "sm_80", "compute_120"], False),
        ((8, 9), ["sm_80", "sm_90"], True),
        ((10, 0), ["sm_90"], False),
        ((12, 0), ["sm_90a", "compute_90"], True),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_passed_over_or_refused(capability, built, usable, monkeypatch, capsys):
    answers = {"is_available": True, "device_count": 1, "get_device_capability": capability, "get_arch_list": built}
    for name, answer in (answers | {"get_device_name": "Old GPU"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *given, answer=answer: answer)
    assert pick_device("auto").type == ("cuda" if usable else "cpu")
    assert ("no kernels for Old GPU" in capsys.readouterr().err) != usable
    if not usable:
        with pytest.raises(ValueError, match="no kernels for Old GPU"):
            pick_device("cuda:0")


def test_data_larger_than_the_gpu_is_refused_and_the_message_names_streaming(monkeypatch, rrl_command):
    monkeypatch.setattr("rrl.commands.job.start.pick_device", lambda name: torch.device("cuda", 1))
    monkeypatch.setattr("rrl.training.memory.LAYER_BYTES", 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (4_000 if device.index == 1 else 1 << 40, 0))
    tiny = "model.hidden_size=2", "model.head_sizes=[2]", "train.batch_size=1", "algo=bc", "out=run"
    status, _, err = rrl_command("train", *pendulum(*tiny))
    assert status == 2 and "GPU memory" in err and "train.stream=true" in err and not Path("run").exists()


def test_a_stored_cuda_graph_is_refused_under_torchrun(monkeypatch, rrl_command):
    config = rrl.train(pendulum("out=run")) / "config.yaml"
    config.write_text(config.read_text().replace("cuda_graph: false", "cuda_graph: true"))
    monkeypatch.setattr("rrl.runtime.ranks.count", lambda: 2)
    status, _, err = rrl_command("resume", "run=run")
    assert status == 2 and "does not run under torchrun" in err

import pytest
import torch
from torch.testing import assert_close

import rrl
from helpers import (
    DISCRETE,
    MODELS,
    QUICK,
    SPECS,
    build,
    each_tensor,
    everything,
    metrics_of,
    pendulum,
    python,
    record,
    result_of,
)
from rrl.training.updater import GraphedUpdate, autocast_update
from worlds import TASK, TINY, lagged_log

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda", 0)
OPTIONS = ["precision=bfloat16", "cuda_graph=true", "stream=true"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("spec", SPECS)
def test_the_gpu_computes_the_cpus_values(spec, model):
    (learner, replay), (on_gpu, _) = build(spec, f"model={model}"), build(spec, f"model={model}", device=CUDA)
    batch = everything(replay)
    q = on_gpu.losses(each_tensor(batch, lambda tensor: tensor.to(CUDA)))[1]["q"]
    assert_close(q.cpu(), learner.losses(batch)[1]["q"], atol=5e-3, rtol=5e-3)  # cuDNN may use TF32


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("spec", SPECS)
def test_an_update_never_waits_for_the_gpu(spec, model):
    learner, replay = build(spec, f"model={model}", device=CUDA)
    learner.update(replay.sample(8))
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = learner.update(replay.sample(8))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(value.is_cuda and value.isfinite() for value in metrics.values())


def test_a_run_moves_between_gpu_and_cpu(rrl_command):
    run = rrl.train(pendulum("device=auto"))
    assert result_of(run)["device"] == "cuda:0"
    for steps, device in [(8, "cuda:0"), (12, "cpu"), (16, "cuda:0")]:
        assert rrl_command("resume", f"run={run}", f"train.steps={steps}", f"device={device}")[0] == 0
        assert (result_of(run)["steps"], result_of(run)["device"]) == (steps, device)


@pytest.mark.parametrize(("algo", "does"), [("dqn", "branched"), ("sac", "box")])
def test_an_online_run_keeps_its_replay_between_gpu_and_cpu(algo, does, rrl_command):
    task = [f"algo={algo}", "env.id=toy_envs:Anything-v0", f"env.kwargs.does={does}", "online.warmup=20"]
    run = rrl.train([*task, *QUICK, "device=cuda"])
    for steps, device in [(8, "cpu"), (12, "cuda:0")]:
        assert rrl_command("resume", f"run={run}", f"train.steps={steps}", f"device={device}")[0] == 0
        assert (result_of(run)["steps"], result_of(run)["device"]) == (steps, device)


@pytest.mark.parametrize("model", MODELS)
def test_a_graph_makes_the_updates_that_eager_code_does(model):
    """Discrete CQL draws no noise, so the two can be compared."""
    (eager, replay), (graphed, _) = (build(DISCRETE, f"model={model}", device=CUDA) for _ in range(2))
    update = GraphedUpdate(graphed, "float32", CUDA)
    for batch in (replay.sample(8) for _ in range(8)):
        assert_close(update(batch), eager.update(batch), atol=1e-3, rtol=1e-3)
    assert_close(graphed.state_dict(), eager.state_dict(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model", MODELS)
def test_bfloat16_keeps_the_memorys_gradients(model):
    def gradient(precision):
        learner, replay = build(DISCRETE, f"model={model}", device=CUDA)
        autocast_update(learner, replay.sample(64), precision)
        return torch.cat([weight.grad.flatten() for weight in learner.critic.encoder.parameters()])

    low, full = gradient("bfloat16"), gradient("float32")
    assert (low - full).norm() < 0.2 * full.norm()


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "CartPole-v1"])
@pytest.mark.parametrize("options", [*OPTIONS, " ".join(OPTIONS)])
def test_each_option_trains_and_its_run_resumes_on_a_cpu(options, env_id, rrl_command):
    data = [f"env.id={env_id}", f"env.dataset={record(env_id)}", "train.steps=12", "train.log_every=1"]
    run = rrl.train([*QUICK, *data, "device=cuda", *(f"train.{option}" for option in options.split())])
    assert len({row["td_loss"] for row in metrics_of(run)}) == 12
    assert rrl_command("resume", f"run={run}", "train.steps=16", "device=cpu", "train.precision=auto")[0] == 0


def test_a_world_that_is_fitted_on_the_gpu_predicts_as_the_cpus_does():
    data = lagged_log()
    worlds = [rrl.load_world(rrl.fit(TASK | {"world.steps": 50, "device": it}, data=data)) for it in ("cpu", "cuda")]
    on_cpu, on_gpu = (world.predict(data["observations"][:10], data["actions"][:20]) for world in worlds)
    assert on_gpu == pytest.approx(on_cpu, abs=0.02)


def test_a_model_based_run_resumes_on_a_cpu_and_is_judged_alike_on_both(rrl_command):
    options = TASK | TINY | {"device": "cuda", "world.steps": 50, "algo.clone_steps": 30, "train.steps": 150}
    run = rrl.train(options | {"algo.actor_lr": 0.03}, data=lagged_log(100))
    assert rrl_command("resume", f"run={run}", "train.steps=160", "device=cpu")[0] == 0
    for method, key in (("compare", "gain"), ("fqe", "value")):
        settings = {"eval.method": method, "eval.updates": 1000, "algo.gamma": 0.8}
        on_cpu, on_gpu = (rrl.evaluate(run, settings | {"device": it})[key] for it in ("cpu", "cuda"))
        assert on_gpu == pytest.approx(on_cpu, rel=0.15, abs=0.1)


def test_a_run_on_the_cpu_leaves_cuda_alone():
    script = f"import rrl, torch; rrl.train({pendulum()}); assert not torch.cuda.is_initialized()"
    assert python("-c", script).returncode == 0

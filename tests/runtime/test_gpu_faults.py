"""What goes wrong only on a GPU, with torch's answers about the GPU replaced."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import rrl
from helpers import memory_of, on_call, pendulum
from rrl.algos.cql import CQL
from rrl.core import RankLost
from rrl.runtime import pick_device, ranks


def replace_answers(monkeypatch, **answers):
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer if callable(answer) else lambda *given, answer=answer: answer)


@pytest.mark.parametrize(
    ("warning", "texts"),
    [
        ("The NVIDIA driver on your system is too old (found version 12040). Please", ["CUDA 12.4", "13.0", "/cu126"]),
        ("The NVIDIA driver on your system is too old (found version 11080). Please", ["CUDA 11.8", "so old"]),
        ("Unexpected error from cudaGetDeviceCount(). Error 803", ["CUDA failed to start", "Error 803"]),
    ],
)
def test_a_driver_that_cuda_cannot_start_on_is_named(warning, texts, monkeypatch, capsys):
    replace_answers(monkeypatch, is_available=lambda: warnings.warn(f"CUDA initialization: {warning}", stacklevel=1))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert pick_device("auto").type == "cpu"
    with pytest.raises(ValueError) as refusal:
        pick_device("cuda")
    for message in (capsys.readouterr().err, str(refusal.value)):
        assert all(text in message for text in texts) and "no GPU" not in message


@pytest.mark.parametrize(
    ("gigabytes", "options", "workers"),
    [
        ([8], [], 5),
        ([8, 4], [], 4),
        ([8, 4], ["device=cuda:0"], 5),
        ([1], [], 1),
        ([80], [], 32),
        ([8], ["device=cpu"], 32),
        ([8], ["hydra.launcher.n_jobs=9"], 9),
    ],
)
def test_a_sweep_starts_no_more_jobs_than_the_gpus_hold(gigabytes, options, workers, monkeypatch, rrl_command):
    replace_answers(monkeypatch, is_available=True, device_count=len(gigabytes), get_arch_list=[])
    replace_answers(monkeypatch, get_device_capability=(8, 0), mem_get_info=lambda gpu: (gigabytes[gpu] * 10**9, 0))
    started = []
    monkeypatch.setattr("rrl.commands.sweep.launchers.usable_cores", lambda: 32)
    monkeypatch.setattr(
        "rrl.commands.sweep.launchers._run_locally", lambda jobs, count, run: [started.append(count), "unrun"]
    )
    rrl_command("train", "-m", *pendulum("device=auto"), "seed=0,1", "hydra/launcher=joblib", *options)
    assert started == [workers]


@pytest.mark.parametrize(
    ("error", "raised", "blames_a_peer"),
    [
        (RuntimeError("[pair.cc:544] Connection closed by peer [127.0.0.1]:4"), RankLost, True),
        (dist.DistBackendError("NCCL error in: NCCLUtils.cpp\nLast error:\nDuplicate GPU detected"), RankLost, False),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), torch.OutOfMemoryError, False),
    ],
)
def test_a_failed_exchange_between_ranks_gives_its_cause(error, raised, blames_a_peer, monkeypatch):
    def fail(*given):
        raise error

    monkeypatch.setattr(dist, "all_reduce", fail)
    with pytest.raises(raised) as caught:
        ranks.weighted_mean(torch.tensor(1))
    assert str(error).splitlines()[-1] in str(caught.value)
    assert ("another rank has ended" in str(caught.value)) == blames_a_peer


def test_training_turns_tf32_off_and_restores_the_callers_choice(monkeypatch):
    backends = torch.backends.cudnn.rnn, torch.backends.cudnn.conv
    before, during = [it.fp32_precision for it in backends], []
    on_call(
        monkeypatch, CQL, "update", 1, lambda metrics: during.extend(it.fp32_precision for it in backends) or metrics
    )
    rrl.train(pendulum())
    assert len(during) == 2 and "tf32" not in during and torch.backends.cudnn.allow_tf32
    assert [it.fp32_precision for it in backends] == before and "tf32" in before


@pytest.mark.parametrize("name", ["lstm", "gru"])
@torch.no_grad()
def test_a_row_longer_than_cudnn_takes_is_run_in_pieces(name):
    memory, x, lengths = memory_of(name, 1, 2, 1), torch.randn(1, 66_000, 1), []
    expected = memory.rnn(x)[0]
    memory.rnn.register_forward_pre_hook(lambda module, given: lengths.append(given[0].shape[1]))
    assert_close(memory(x, memory.initial_carry()[None])[0], expected)
    assert max(lengths) <= 65_535 and sum(lengths) == 66_000

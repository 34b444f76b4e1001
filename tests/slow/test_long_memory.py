"""The T-maze results of docs/performance.md. Each test prints its figure."""

import time

import gymnasium as gym
import numpy as np
import pytest

import rrl
from helpers import as_rows, play, result_of, write_hdf5
from rrl.envs.tmaze import guess

pytestmark = pytest.mark.slow
each_seed = pytest.mark.parametrize("seed", [0, 1, 2])


def success(*overrides):
    began = time.process_time()
    run = rrl.train(["model=mingru", "eval.episodes=100", "eval.num_envs=100", "device=cpu", *overrides])
    print(f"success {result_of(run)['return_mean']} after {time.process_time() - began:.0f} CPU seconds")
    return result_of(run)["return_mean"]


@each_seed
@pytest.mark.parametrize("distractors", [0, 1])
def test_the_preset_at_2000_steps(distractors, seed):
    maze = ["env=tmaze", "env.kwargs.length=2000", f"env.kwargs.distractors={distractors}"]
    assert success(*maze, f"seed={seed}") >= 0.95


def maze_file(length, seed):
    rng, maze = np.random.default_rng(seed), gym.make("TMaze-v0", length=length, distractors=1)
    path = write_hdf5("maze.h5", **as_rows(play(maze, 200, lambda seen: guess(seen, rng), 7000)))
    return ["env.id=rrl.envs.tmaze:TMaze-v0", f"env.kwargs={{length:{length},distractors:1}}", f"env.dataset={path}"]


@each_seed
@pytest.mark.parametrize("length", [10, 100, 1000])
def test_auto_needs_only_the_file(length, seed):
    assert success(*maze_file(length, seed), "model=auto", f"seed={seed}") >= 0.95


@each_seed
def test_the_transformer_at_200_steps(seed):
    assert success("env=tmaze", "env.kwargs.length=200", "model=transformer", f"seed={seed}") >= 0.95


@each_seed
def test_a_file_with_no_preset(seed):
    sizes = ["model.hidden_size=32", "train.seq_len=episode", "train.batch_size=8", "train.steps=1500"]
    assert success(*maze_file(2000, seed), *sizes, f"seed={seed}") >= 0.95

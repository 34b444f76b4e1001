# @package _global_
defaults:
  - override /env: pendulum-mixed
  - override /hydra/launcher: joblib

env: {observe: positions}
train: {steps: 6000, threads: 1}
eval: {episodes: 50, num_envs: 50}
device: cpu

hydra:
  sweeper:
    params:
      algo: bc,cql,iql,td3_bc
      env.dataset: rrl/pendulum/random-v0,rrl/pendulum/mixed-v0,runs/results/data/expert_pendulum.npz
      seed: 0,1,2

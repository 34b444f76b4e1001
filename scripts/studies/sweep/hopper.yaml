# @package _global_
defaults:
  - override /env: hopper-medium
  - override /hydra/launcher: joblib

env: {dataset: rehearsal/hopper/sampled-v0, observe: positions}
train: {steps: 10000, threads: 1}
eval: {every: 2500, episodes: 20}
device: cpu

hydra:
  sweeper:
    params:
      algo: bc,cql
      seed: 0

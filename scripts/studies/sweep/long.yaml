# @package _global_
defaults:
  - override /env: halfcheetah-medium
  - override /algo: cql
  - override /hydra/launcher: joblib

train: {steps: 100000, threads: 1}
eval: {every: 5000, episodes: 20}
device: cpu

hydra:
  sweeper:
    params:
      env.dataset: rehearsal/halfcheetah/sampled-v0
      seed: 0

# @package _global_
defaults:
  - override /env: halfcheetah-medium
  - override /hydra/launcher: joblib

train: {steps: 15000, threads: 1}
eval: {every: 2500, episodes: 20}
device: cpu

hydra:
  sweeper:
    params:
      algo: bc,cql
      env.dataset: rehearsal/halfcheetah/sampled-v0,rehearsal/halfcheetah/greedy-v0
      seed: 0

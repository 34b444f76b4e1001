# @package _global_
# scripts/results.py runs this once as it is, and once for each of its CHANGES.
defaults: [pendulum, _self_]

train: {steps: 3000}
eval: {every: 3000}

hydra:
  sweeper:
    params:
      algo: cql
      env.dataset: rrl/pendulum/mixed-v0,runs/results/data/expert_pendulum.npz
      seed: 100

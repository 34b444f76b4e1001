# @package _global_
defaults: [pendulum, _self_]

hydra:
  sweeper:
    params:
      algo: cql,iql,td3_bc
      env.dataset: runs/results/data/times-1000.npz,runs/results/data/plus-100.npz
      seed: 0

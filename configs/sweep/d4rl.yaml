# @package _global_
# D4RL's nine locomotion files; docs/results.md has published scores to compare with.
# 108 long runs, with downloads: rrl train -m sweep=d4rl out=runs/d4rl
defaults:
  - override /hydra/launcher: joblib

hydra:
  sweeper:
    params:
      env: glob(*-medium*-v2)
      algo: bc,cql,iql,td3_bc
      seed: 0,1,2

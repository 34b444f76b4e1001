# @package _global_
# Minari's nine locomotion sets.
# 108 long runs, with downloads: rrl train -m sweep=minari out=runs/minari
defaults:
  - override /hydra/launcher: joblib

hydra:
  sweeper:
    params:
      env: glob([*-simple,*-medium,*-expert])
      algo: bc,cql,iql,td3_bc
      seed: 0,1,2

# @package _global_
# The offline memory benchmark: CQL with each memory and with none, and behaviour cloning.
# 108 runs of about half a minute: rrl train -m sweep=popgym out=runs/popgym
defaults:
  - override /hydra/launcher: joblib

hydra:
  sweeper:
    params:
      env: glob(popgym-*-random)
      learner: bc,mlp,lstm,gru,mingru,transformer
      seed: 0,1,2

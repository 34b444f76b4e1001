# @package _global_
# Does memory help? rrl train -m sweep=memory
defaults:
  - override /env: pendulum-mixed
  - override /hydra/launcher: joblib

env:
  observe: positions
train:
  steps: 4000

hydra:
  sweeper:
    params:
      model: lstm,mlp
      seed: 0,1,2

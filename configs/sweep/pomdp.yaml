# @package _global_
# Offline RL under partial observability: rrl train -m sweep=pomdp out=runs/pomdp
# It takes D4RL's halfcheetah-medium-v2. Add env=glob(*-medium-v2) for all three robots, or env.dataset=FILE.
defaults:
  - override /env: halfcheetah-medium-v2
  - override /hydra/launcher: joblib

hydra:
  sweeper:
    params:
      pomdp: positions,flicker,noise,delay
      learner: bc,mlp,lstm
      seed: 0,1

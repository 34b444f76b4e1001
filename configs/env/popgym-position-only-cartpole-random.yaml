# @package _global_
# Uniformly random play, generated on first use. Needs the popgym extra.
defaults: [/task/popgym-random@_here_, _self_]
env:
  id: popgym:popgym-PositionOnlyCartPoleEasy-v0
  dataset: rrl/popgym/position-only-cartpole-random-v0

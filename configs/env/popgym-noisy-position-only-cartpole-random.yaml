# @package _global_
# Uniformly random play, generated on first use. Needs the popgym extra.
defaults: [/task/popgym-random@_here_, _self_]
env:
  id: popgym:popgym-NoisyPositionOnlyCartPoleEasy-v0
  dataset: rrl/popgym/noisy-position-only-cartpole-random-v0

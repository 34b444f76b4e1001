# @package _global_
# Uniformly random play, generated on first use. Needs the popgym extra.
defaults: [/task/quiz@_here_, /task/popgym-random@_here_, _self_]
env:
  id: popgym:popgym-CountRecallEasy-v0
  dataset: rrl/popgym/count-recall-random-v0

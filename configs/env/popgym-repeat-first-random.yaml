# @package _global_
# Uniformly random play, generated on first use. Needs the popgym extra.
defaults: [/task/quiz@_here_, /task/popgym-random@_here_, _self_]
env:
  id: popgym:popgym-RepeatFirstEasy-v0
  dataset: rrl/popgym/repeat-first-random-v0

# @package _global_
# Uniformly random play, generated on first use. Needs the popgym extra.
defaults: [/task/quiz@_here_, /task/popgym-random@_here_, _self_]
env:
  id: popgym:popgym-MultiarmedBanditEasy-v0
  dataset: rrl/popgym/multiarmed-bandit-random-v0
train: {steps: 1200} # its episodes are four times as long as the others'

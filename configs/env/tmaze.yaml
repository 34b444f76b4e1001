# @package _global_
# A cue at the start says which way to turn at the end. The data is generated on first use. Try model=mingru.
env:
  id: rrl.envs.tmaze:TMaze-v0
  kwargs:
    length: 100 # the corridor's length, in steps
    distractors: 0 # extra observation entries that are pure noise
  dataset: rrl/tmaze/length-${env.kwargs.length}-distractors-${env.kwargs.distractors}-v0
model: {hidden_size: 32}
train: {seq_len: episode, steps: 1500}
eval: {every: 500}

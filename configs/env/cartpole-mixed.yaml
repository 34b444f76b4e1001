# A scripted controller mixed with random actions, generated on first use.
defaults: [/task/cartpole@_here_, _self_]
dataset: rrl/cartpole/mixed-v0

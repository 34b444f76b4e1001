# A controller that steers towards 100, with a fifth of its actions random, generated on first use.
defaults: [/task/industrial@_here_, _self_]
dataset: rrl/industrial/bad-v0

# D4RL's file, downloaded on first use.
defaults: [/task/walker2d@_here_, _self_]
id: Walker2d-v4 # the closest version to D4RL's simulator that still installs
dataset: walker2d-expert-v2
d4rl_scale: walker2d

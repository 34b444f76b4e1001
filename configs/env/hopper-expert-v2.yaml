# D4RL's file, downloaded on first use.
defaults: [/task/hopper@_here_, _self_]
id: Hopper-v4 # the closest version to D4RL's simulator that still installs
dataset: hopper-expert-v2
d4rl_scale: hopper

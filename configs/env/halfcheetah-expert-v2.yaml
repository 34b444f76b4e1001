# D4RL's file, downloaded on first use.
defaults: [/task/halfcheetah@_here_, _self_]
id: HalfCheetah-v4 # the closest version to D4RL's simulator that still installs
dataset: halfcheetah-expert-v2
d4rl_scale: halfcheetah

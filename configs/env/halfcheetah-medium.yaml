# Minari's set, downloaded on first use. It is not D4RL's, and has no D4RL score.
defaults: [/task/halfcheetah@_here_, _self_]
dataset: mujoco/halfcheetah/medium-v0

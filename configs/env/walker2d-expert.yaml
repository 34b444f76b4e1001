# Minari's set, downloaded on first use. It is not D4RL's, and has no D4RL score.
defaults: [/task/walker2d@_here_, _self_]
dataset: mujoco/walker2d/expert-v0

# Minari's set, downloaded on first use. It is not D4RL's, and has no D4RL score.
defaults: [/task/hopper@_here_, _self_]
dataset: mujoco/hopper/expert-v0

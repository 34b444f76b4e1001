# A scripted controller mixed with random actions, generated on first use.
defaults: [/task/pendulum@_here_, _self_]
dataset: rrl/pendulum/mixed-v0

# A million steps of a half-trained SAC policy, generated on first use. It follows D4RL's recipe, but is not its data.
defaults: [/task/halfcheetah@_here_, _self_]
dataset: rrl/halfcheetah/medium-local-v0

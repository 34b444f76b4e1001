# Weights & Biases, in addition to the local files; see docs/tracking.md.
name: wandb
project: null # null is $WANDB_PROJECT, or rrl
entity: null # null is your account's default
group: null # a sweep puts its own name here
id: null # the wandb run's id; null makes a new one

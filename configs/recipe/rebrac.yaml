# @package _global_
# Tarasov et al. 2023, "Revisiting the Minimalist Approach to Offline Reinforcement Learning".
defaults:
  - override /algo: td3_bc
  - override /model: mlp

model: {head_sizes: [256, 256, 256], layer_norm: true}
train: {steps: 1000000, batch_size: 128, precision: float32} # with a memory, each row of a batch has 8 steps
algo:
  gamma: 0.99
  tau: 0.005
  memory_lr_scale: 1.0
  standardize_rewards: false
  reward_scale: 1.0
  average_policy: false
  actor_lr: 1.0e-3
  critic_lr: 1.0e-3
  actor_penalty: 0.001 # the paper tunes these two for each data set; these are for halfcheetah-medium-v2
  critic_penalty: 0.01
  target_penalty: 0.0
  actor_every: 2
  target_actor: true
  history_dropout: 0.0

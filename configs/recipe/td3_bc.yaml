# @package _global_
# Fujimoto and Gu 2021, "A Minimalist Approach to Offline Reinforcement Learning".
defaults:
  - override /algo: td3_bc
  - override /model: mlp

model: {head_sizes: [256, 256], layer_norm: false}
train: {steps: 1000000, batch_size: 32, precision: float32} # with a memory, each row of a batch has 8 steps
algo:
  gamma: 0.99
  tau: 0.005
  memory_lr_scale: 1.0
  standardize_rewards: false
  reward_scale: 1.0
  average_policy: false
  actor_lr: 3.0e-4
  critic_lr: 3.0e-4
  alpha: 2.5
  target_penalty: 0.0
  actor_every: 2
  target_actor: true
  history_dropout: 0.0

# @package _global_
# Kostrikov et al. 2021, "Offline Reinforcement Learning with Implicit Q-Learning", with its settings for MuJoCo.
defaults:
  - override /algo: iql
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
  expectile: 0.7
  beta: 3.0
  standardize_advantages: false
  likelihood: true
  decay_steps: ${train.steps}
  return_range: 1000.0

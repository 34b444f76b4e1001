# @package _global_
# Kumar et al. 2020, "Conservative Q-Learning for Offline RL", with the settings that CORL uses on MuJoCo.
defaults:
  - override /algo: cql
  - override /model: mlp

model: {head_sizes: [256, 256, 256], layer_norm: false}
train: {steps: 1000000, batch_size: 32, precision: float32} # with a memory, each row of a batch has 8 steps
algo:
  gamma: 0.99
  tau: 0.005
  memory_lr_scale: 1.0
  standardize_rewards: false
  reward_scale: 1.0
  average_policy: false
  actor_lr: 3.0e-5
  critic_lr: 3.0e-4
  penalty: exact
  num_repeat_actions: 10
  penalty_weight: 10.0
  imitation: 0.0
  initial_temperature: 1.0
  history_dropout: 0.0

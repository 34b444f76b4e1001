algo:
  name: cql
  gamma: 0.99
  tau: 0.02
  actor_lr: 0.001
  critic_lr: 0.01
  memory_lr_scale: 1.0
  standardize_rewards: true
  reward_scale: 0.3
  penalty: sampled
  penalty_weight: 1.0
  num_repeat_actions: 10
  lagrange_threshold: null
  imitation: 0.4
model:
  name: gru
  state_shape:
  - 2
  hidden_size: 3
  num_layers: 1
  head_sizes:
  - 4
  differences: true
  previous_action: true
  layer_norm: true
env:
  id: CartPole-v1
  kwargs:
    max_episode_steps: 12
  dataset: data.hdf5
  observe:
  - 0
  - 2
  observe_sets: {}
  action_type: null
  d4rl_scale: null
train:
  steps: 6
  batch_size: 4
  seq_len: 8
  burn_in: 8
  threads: null
  log_every: 3
  checkpoint_every: 1000
eval:
  method: rollout
  every: 1000
  episodes: 2
  num_envs: 10
logger:
  name: local
device: cpu
seed: 0
out: .

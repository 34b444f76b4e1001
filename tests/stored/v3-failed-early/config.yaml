env:
  id: Pendulum-v1
  kwargs:
    max_episode_steps: 12
  dataset: absent.hdf5
  observe:
  - 0
  - 1
  observe_sets: {}
  columns:
    observation: null
    action: null
    reward: null
    next_observation: null
    episode: null
    start: null
    time: null
    terminated: null
    truncated: null
  ends: null
  action_type: null
  d4rl_scale: null
  num_envs: 4
  vectorization: sync
model:
  state_shape: null
  hidden_size: 3
  num_layers: 1
  head_sizes:
  - 4
  differences: true
  previous_action: null
  layer_norm: true
  timescale: null
  name: gru
train:
  steps: 6
  env_steps: null
  init_from: null
  batch_size: 4
  seq_len: 8
  burn_in: null
  threads: null
  precision: auto
  cuda_graph: false
  stream: false
  log_every: 3
  checkpoint_every: 1000
online:
  enabled: null
  warmup: null
  steps_per_update: null
  replay_size: null
  epsilon: null
  epsilon_steps: null
  data_share: null
eval:
  method: fqe
  updates: 40
  every: null
  episodes: 2
  num_envs: 10
  holdout: null
device: cpu
seed: 0
out: .
algo:
  name: cql
  gamma: 0.99
  tau: null
  critic_lr: null
  memory_lr_scale: null
  standardize_rewards: true
  reward_scale: 0.3
  penalty_weight: null
  lagrange_threshold: null
  actor_lr: null
  penalty: sampled
  num_repeat_actions: 10
  imitation: 0.4
logger:
  name: local

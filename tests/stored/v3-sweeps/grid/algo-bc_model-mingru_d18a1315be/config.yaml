algo:
  name: bc
  actor_lr: 0.003
  memory_lr_scale: 1.0
  gamma: 0.99
model:
  name: mingru
  state_shape:
  - 3
  hidden_size: 2
  num_layers: 1
  head_sizes:
  - 2
  differences: true
  previous_action: false
  layer_norm: true
  timescale: 16
env:
  id: Pendulum-v1
  kwargs:
    max_episode_steps: 5
  dataset: data.hdf5
  observe: null
  observe_sets: {}
  action_type: null
  d4rl_scale: null
  num_envs: 4
  vectorization: sync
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
  light: false
train:
  steps: 2
  batch_size: 2
  seq_len: 8
  burn_in: 8
  threads: null
  log_every: 100
  checkpoint_every: 1000
  env_steps: null
  init_from: null
  precision: auto
  cuda_graph: false
  stream: false
online:
  enabled: null
  warmup: null
  steps_per_update: null
  replay_size: null
  epsilon: null
  epsilon_steps: null
  data_share: null
eval:
  method: rollout
  every: 1000
  episodes: 1
  num_envs: 10
  holdout: 0.0
  updates: null
logger:
  name: local
  project: null
  entity: null
  group: null
  id: null
device: cpu
seed: 0
out: .

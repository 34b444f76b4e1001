algo:
  name: model_based
  gamma: 0.99
  memory_lr_scale: 1.0
  actor_lr: 0.003
  caution: 1.0
  clone_steps: 5
  horizon: 4
model:
  name: lstm
  state_shape:
  - 2
  hidden_size: 4
  num_layers: 1
  head_sizes:
  - 4
  differences: true
  previous_action: false
  layer_norm: true
  timescale: null
env:
  id: null
  kwargs: {}
  dataset: data.npz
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
    mask: null
    tag: null
    value: null
  ends: null
  light: false
  reward: null
  baseline: null
  constraints: {}
  exogenous:
  - 1
  actuator: null
  limits:
    low: null
    high: null
    rate: null
  missing:
    markers: null
    hold: null
  period: null
  time_format: null
train:
  steps: 60
  batch_size: 32
  seq_len: 8
  burn_in: 8
  threads: null
  log_every: 100
  checkpoint_every: 1000
  env_steps: null
  init_from: null
  precision: auto
  memory_steps: null
  augment: null
  trace: true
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
world:
  path: null
  steps: 300
eval:
  method: rollout
  every: 1000
  episodes: 0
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
plugins: []

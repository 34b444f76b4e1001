algo:
  name: td3_bc
  gamma: 0.99
  memory_lr_scale: 1.0
  critic_lr: 0.001
  tau: 0.02
  standardize_rewards: true
  reward_scale: 0.3
  actor_lr: 0.003
  imitation: 0.4
  alpha: null
  target_penalty: 0.05
model:
  name: lstm
  state_shape:
  - 5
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
  dataset: tank.csv
  observe: null
  observe_sets: {}
  action_type: null
  d4rl_scale: null
  num_envs: 4
  vectorization: sync
  columns:
    observation:
    - TT-1.PV
    - Weather
    - FV-1.ZT
    action: FV-1.OP
    reward: null
    next_observation: null
    episode: null
    start: null
    time: Timestamp
    terminated: null
    truncated: null
    mask: null
    tag: null
    value: null
  ends: null
  light: false
  reward: -0.01 * `FV-1.OP` - abs(next(`TT-1.PV`) - 20)
  baseline: Mode == 'AUTO'
  constraints:
    warm: next(`TT-1.PV`) >= 19
  exogenous:
  - Weather
  actuator:
  - FV-1.ZT
  limits:
    low: 0
    high: 100
    rate: 10
  missing:
    markers:
    - Bad
    hold: 2
  period: null
  time_format: null
train:
  steps: 6
  batch_size: 4
  seq_len: 8
  burn_in: 8
  threads: null
  log_every: 3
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
  episodes: 20
  num_envs: 10
  holdout: 0.1
  updates: null
logger:
  name: local
  project: null
  entity: null
  group: null
  id: null
device: cpu
seed: 0
out: v4-task
plugins: []

algo:
  name: model_based
  gamma: 0.99
  memory_lr_scale: 1.0
  actor_lr: 0.003
  caution: 1.0
  clone_steps: 6
  horizon: null
model:
  name: lstm
  state_shape:
  - 4
  hidden_size: 3
  num_layers: 1
  head_sizes:
  - 4
  differences: true
  previous_action: true
  incremental: true
  layer_norm: true
  previous_reward: false
  target_return: null
  actor: gaussian
  actor_args: {}
  timescale: null
env:
  id: null
  kwargs: {}
  dataset: loop.csv
  observe: null
  observe_sets: {}
  privileged: false
  corrupt:
    noise: 0.0
    flicker: 0.0
    dropout: 0.0
    delay: 0
  action_type: null
  d4rl_scale: null
  num_envs: 4
  vectorization: sync
  columns:
    observation:
    - PV
    - SP
    - LOAD
    - POS
    action: OP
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
  reward: -((next(PV) - SP) / -2.373162) ** 2 - 0.002 * OP - 0.001 * (OP - previous(OP))
    ** 2
  baseline: MODE == 'AUTO'
  constraints:
    in_band: abs(next(PV) - 400.0) <= 7.119487
  exogenous:
  - LOAD
  setpoints:
  - SP
  actuator:
  - POS
  terminal_cost: null
  min_gain: null
  limits:
    low: 0
    high: 100
    rate: null
  missing:
    markers: null
    hold: null
  period: null
  time_format: null
  action_shift: null
train:
  steps: 8
  batch_size: 4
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
  steps: null
eval:
  method: rollout
  every: 1000
  episodes: 20
  num_envs: 10
  holdout: 0.0
  updates: null
  deterministic: true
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

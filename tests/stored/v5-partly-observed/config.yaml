algo:
  name: iql
  gamma: 0.99
  memory_lr_scale: 1.0
  critic_lr: 0.001
  tau: 0.02
  standardize_rewards: true
  reward_scale: 0.3
  return_range: null
  num_critics: 2
  actor_lr: 0.003
  expectile: 0.8
  beta: 3.0
  standardize_advantages: true
  average_policy: true
  likelihood: false
  decay_steps: null
model:
  name: lstm
  state_shape:
  - 2
  hidden_size: 3
  num_layers: 1
  head_sizes:
  - 4
  differences: true
  previous_action: true
  incremental: false
  layer_norm: true
  previous_reward: false
  target_return: null
  actor: mixture
  actor_args:
    components: 2
  timescale: null
env:
  id: Pendulum-v1
  kwargs:
    max_episode_steps: 12
  dataset: data.hdf5
  observe:
  - 0
  - 1
  observe_sets: {}
  privileged: true
  corrupt:
    noise: 0.1
    flicker: 0.2
    dropout: 0.0
    delay: 1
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
  exogenous: null
  setpoints: null
  actuator: null
  terminal_cost: null
  min_gain: null
  limits:
    low: null
    high: null
    rate: null
  missing:
    markers: null
    hold: null
  period: null
  time_format: null
  action_shift: null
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
  episodes: 2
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

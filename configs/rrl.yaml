# Every key outside `algo`. A null marked "auto" is chosen from the data; see docs/configuration.md.
defaults:
  - _self_
  - algo: cql
  - model: lstm
  - env: null
  - logger: local

env:
  id: null # Gymnasium id, or module:Id; null turns evaluation off
  kwargs: {} # arguments of gymnasium.make
  dataset: null # a Minari id, a D4RL name, or a path
  observe: null # what the agent sees: null for all, a list of indices, or a name from observe_sets
  observe_sets: {} # named lists of indices; presets define positions and velocities
  action_type: null # discrete or continuous, where the file cannot say
  d4rl_scale: null # halfcheetah, hopper or walker2d: report D4RL's normalised score

model:
  state_shape: null # ONE frame as the network sees it; derived when null, checked when given
  hidden_size: null # auto: width of the memory
  num_layers: 1 # depth of the memory
  head_sizes: null # auto: widths of each head's layers
  differences: true # show each frame's change from the last
  previous_action: null # auto: show the action that led to each frame
  layer_norm: true # in the Q heads

train:
  steps: null # auto: gradient updates in all
  batch_size: null # auto: slices in an update
  seq_len: 8 # supervised steps in a slice
  burn_in: 8 # steps before them that only fill the memory
  threads: null # CPU threads; null is 1 for small tasks, else half the cores, up to 4
  log_every: 100 # updates between rows of metrics.jsonl
  checkpoint_every: 1000

eval:
  method: rollout
  every: null # auto: updates between evaluations
  episodes: 20 # 0 turns evaluation off
  num_envs: 10 # simulators stepped together; the returns do not depend on it

device: auto # auto, cpu, cuda or cuda:N
seed: 0
out: null # the run folder; null makes a new one under runs/

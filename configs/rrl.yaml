# A null marked "auto" is chosen from the data; see docs/configuration.md.
# The keys under `algo` and `model` have their defaults in each algorithm's and memory's own Python file.
defaults:
  - _self_
  - algo: cql
  - model: lstm
  - env: null
  - logger: local
  - optional hydra_defaults/launcher@hydra.launcher: null # a sweep picks these two
  - optional hydra_defaults/sweeper@hydra.sweeper: null
  - sweep: null

env:
  id: null # Gymnasium id, or module:Id; null turns evaluation off
  kwargs: {} # arguments of gymnasium.make
  dataset: null # a Minari id, a D4RL name, or a path; null learns online
  observe: null # what the agent sees: null for all, a list of indices, keys or columns, or a name from observe_sets
  observe_sets: {} # named lists of indices; presets define positions and velocities
  columns: # of a CSV, Parquet or NPZ file: a name, a prefix* or a list; null goes by the names, and [] is none
    observation: null
    action: null
    reward: null
    next_observation: null
    episode: null # the id
    start: null # flags an episode's first row
    time: null
    terminated: null
    truncated: null
  ends: null # terminated or truncated, where such a file has only `done`, or no flag at all
  action_type: null # discrete or continuous, where the file cannot say
  d4rl_scale: null # halfcheetah, hopper or walker2d: report D4RL's normalised score
  light: false # two frames tell the state, so auto takes a small task's memory and batch, which halves a large one's time
  num_envs: 4 # simulators that gather experience, online and in rrl collect
  vectorization: sync # sync, or async: each simulator in its own process

model:
  timescale: null # auto, for mingru: the timescale of its slowest unit at initialisation, in steps

train:
  steps: null # auto: gradient updates in all
  env_steps: null # online: the run's length in simulator steps, in place of steps
  init_from: null # a run whose weights start this one
  batch_size: null # auto: slices in an update
  seq_len: 8 # supervised steps in a slice, or episode
  burn_in: null # auto: steps before them that only fill the memory
  threads: null # CPU threads; null is 1 for small tasks, else half the cores, up to 4
  precision: auto # float32 or bfloat16; auto takes bfloat16 for wide networks on a CPU that has it
  cuda_graph: false # replay each update as one CUDA graph; untested on GPUs
  stream: false # keep the data on the host and send each batch to the GPU; untested on GPUs
  log_every: 100 # updates between rows of metrics.jsonl
  checkpoint_every: 1000

online: # see docs/online.md
  enabled: null # auto: where there is no data set, or there are both train.init_from and train.env_steps
  warmup: null # auto: simulator steps before the first update
  steps_per_update: null # auto: simulator steps for each update
  replay_size: null # auto: frames that are kept
  epsilon: null # auto, for discrete actions: the share that is random in the end
  epsilon_steps: null # auto: simulator steps in which it falls there from 1
  data_share: null # auto: the share of a batch that comes from env.dataset

eval:
  method: rollout # fqe also estimates the last policy's value from the data, which a search then maximises
  updates: null # auto: of that estimate
  every: null # auto: updates between evaluations
  episodes: 20 # 0 turns evaluation off
  num_envs: 10 # simulators stepped together; the returns do not depend on it
  holdout: null # auto: the share of the data that is kept from training to show errors on; 0.1 with no simulator

plugins: [] # modules to import, which register algorithms, memories or readers
device: auto # auto, cpu, cuda or cuda:N
seed: 0
out: null # the run folder, or the parent of a sweep's; null makes a new one under runs/

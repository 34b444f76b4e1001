# A null marked "auto" is chosen from the data; see docs/configuration.md.
# The keys under `algo` and `model` have their defaults in each algorithm's and memory's own Python file.
defaults:
  - _self_
  - model: lstm
  - algo: cql
  - env: null
  - logger: local
  - optional hydra_defaults/launcher@hydra.launcher: null # these two follow a sweep's launcher and sweeper
  - optional hydra_defaults/sweeper@hydra.sweeper: null
  - recipe: null # an algorithm with its published networks and settings
  - learner: null # an algorithm and a memory under one name, for a sweep that does not cross the two
  - optional recipe/single_steps@_global_: ${recipe}_${model} # the batch of a recipe that is given no memory
  - pomdp: null # one way to hide the state, for sweep=pomdp
  - sweep: null

env:
  id: null # Gymnasium id, or module:Id; null turns evaluation off
  kwargs: {} # arguments of gymnasium.make
  dataset: null # a Minari id, a D4RL name, or a path; null learns online
  observe: null # what the agent sees: null for all, a list of indices, keys or columns, or a name from observe_sets
  observe_sets: {} # named lists of indices; presets define positions and velocities
  privileged: false # critics and worlds also read the entries that observe hides
  corrupt: # of what the agent sees, in the data and the simulator alike; see docs/partial_observability.md
    noise: 0.0 # Gaussian, in each entry's standard deviations
    flicker: 0.0 # the probability that a whole frame is lost
    dropout: 0.0 # the probability that one entry is lost
    delay: 0 # the steps by which observations arrive late
  columns: # of a table: a name, a prefix* or a list; null finds them by name, and [] is none
    observation: null
    action: null
    reward: null
    next_observation: null
    episode: null # the episode id
    start: null # flags an episode's first row
    time: null
    terminated: null
    truncated: null
    mask: null # which discrete actions were allowed
    tag: null # these two describe a long table, with one reading in each row
    value: null
  ends: null # terminated or truncated, where such a file has only `done`, or no flag at all
  reward: null # a formula, which replaces the logged reward; docs/tasks.md explains it and the keys down to time_format
  baseline: null # a condition: the rows in which the controller to beat was in charge; null is all rows
  constraints: {} # by name, comparisons that should hold at every step
  exogenous: null # the observations that act on the plant, and that no action affects, such as the weather
  setpoints: null # the observations that only the controller and the formulas read: targets, prices, schedules
  terminal_cost: null # what a true end costs a model-based policy, in the reward's units
  min_gain: null # the least gain of a step that is worth having; null follows the rewards' standard deviation
  actuator: null # the observations that show where the actuators stand, one for each entry of the action
  limits: # a number, or one for each entry of the action
    low: null
    high: null
    rate: null # the largest change in a step
  missing:
    markers: null # texts that mean "no reading"
    hold: null # for how many steps the last reading stands in for a missing one; null refuses missing cells
  period: null # resample the log to this step, such as 10min
  time_format: null # a strptime pattern, for dates that are ambiguous
  action_shift: null # 1 if a row's action produced that row's observation; null follows the file's layout
  action_type: null # discrete or continuous, where the file is ambiguous
  d4rl_scale: null # halfcheetah, hopper or walker2d: report D4RL's normalised score
  light: false # if two observations determine the state: use a small task's memory and batch, for speed
  num_envs: 4 # simulators that collect experience, online and in rrl collect
  vectorization: sync # sync, or async: each simulator in its own process

model:
  timescale: null # auto, for mingru: the timescale of its slowest unit at initialisation, in steps

train:
  steps: null # auto: the total number of gradient updates
  env_steps: null # online: the run's length in simulator steps, in place of steps
  init_from: null # a run whose weights initialise this one
  batch_size: null # auto: slices (sequences of steps from one episode) in a batch
  seq_len: 8 # steps in a slice that the loss is computed on; `episode` trains on whole episodes
  burn_in: null # auto: steps before those, which only warm up the recurrent hidden state
  memory_steps: null # how far back the history helps, if known; model=auto measures it, and short slices get a warning
  augment: null # offline, each slice's images are shifted by a few pixels, unless this is false
  threads: null # CPU threads; null is 1 to 4 by the task's size, and at most half the cores
  precision: auto # float32 or bfloat16; auto uses bfloat16 for wide networks on a CPU that supports it
  trace: true # on the CPU, run the kernels of an update without Python; the result is the same
  cuda_graph: false # replay each update as one CUDA graph; untested on GPUs
  stream: false # keep the data on the host and send each batch to the GPU; untested on GPUs
  log_every: 100 # updates between rows of metrics.jsonl
  checkpoint_every: 1000

online: # see docs/online.md
  enabled: null # auto: true with no data set, or with both train.init_from and train.env_steps
  warmup: null # auto: simulator steps before the first update
  steps_per_update: null # auto: simulator steps for each update
  replay_size: null # auto: the replay buffer's capacity, in observations
  epsilon: null # auto, for discrete actions: the final fraction of random actions
  epsilon_steps: null # auto: simulator steps over which epsilon falls from 1 to that value
  data_share: null # auto: the fraction of a batch that comes from env.dataset

world: # the simulator that rrl fit and algo=model_based learn from the data; see docs/model_based.md
  path: null # a fitted world to use; null fits one in the run's folder
  steps: null # gradient updates of its network; null chooses them from the data's size

eval:
  method: rollout # fqe or compare also judges the final policy from the data, and a search maximises that
  updates: null # auto: gradient updates of the fqe fit
  every: null # auto: updates between evaluations
  episodes: 20 # 0 turns evaluation off
  deterministic: true # false samples the actions
  num_envs: 10 # simulators stepped together; deterministic returns do not depend on it
  holdout: null # auto: the fraction of the data that is held out to measure errors on; 0.1 with no simulator

plugins: [] # modules to import, which register algorithms, memories or readers
device: auto # auto, cpu, cuda or cuda:N
seed: 0
out: null # the run folder, or the parent of a sweep's; null makes a new one under runs/

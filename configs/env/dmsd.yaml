# NeoRL-2's two masses, with their velocities hidden. A PID controller's log is generated on first use.
id: rrl.envs.dmsd:rrl/DMSD-v0
dataset: rrl/dmsd/pid-v0
observe: positions
observe_sets:
  positions: [0, 1, 4, 5] # with the targets
  velocities: [2, 3, 4, 5]
setpoints: [4, 5]
reward: -log(abs(next(obs[0] - obs[4])) + 0.01) - log(abs(next(obs[1] - obs[5])) + 0.01)

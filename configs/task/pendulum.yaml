# Shared by the Pendulum presets.
id: Pendulum-v1
observe_sets:
  positions: [0, 1]
  velocities: [2]

# Shared by the Hopper presets.
id: Hopper-v5
observe_sets:
  positions: [0, 1, 2, 3, 4]
  velocities: [5, 6, 7, 8, 9, 10]

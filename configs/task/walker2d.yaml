# Shared by the Walker2d presets.
id: Walker2d-v5
observe_sets:
  positions: [0, 1, 2, 3, 4, 5, 6, 7]
  velocities: [8, 9, 10, 11, 12, 13, 14, 15, 16]

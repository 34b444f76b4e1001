# Shared by the CartPole presets.
id: CartPole-v1
observe_sets:
  positions: [0, 2]
  velocities: [1, 3]

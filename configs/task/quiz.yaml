# Shared by the POPGym tasks in which an action affects only the immediate reward.
algo:
  gamma: 0.5 # later rewards only add noise

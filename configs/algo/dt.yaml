# @package _global_
# The keys' defaults are in rrl/algos/dt.py. This file only changes the default memory.
defaults: [override /model: transformer]
algo: {name: dt}

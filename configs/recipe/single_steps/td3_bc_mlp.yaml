# @package _global_
# With no memory, a batch is single transitions, and the heads read the observation directly.
model: {num_layers: 0}
train: {batch_size: 256, seq_len: 1, burn_in: 0}

# Shared by the offline POPGym presets, so that every task and memory has the same sizes.
model: {hidden_size: 64, head_sizes: [64, 64]}
train: {seq_len: episode, steps: 3000}
eval: {episodes: 100, num_envs: 50}

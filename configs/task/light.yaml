# Where two frames tell the state, a narrow memory and a small batch learn it in less time.
model: {hidden_size: 64}
train: {batch_size: 32}

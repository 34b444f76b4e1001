# Shared by the Industrial Benchmark's presets, which need the `industrial` extra.
id: rrl.envs.industrial:rrl/Industrial-v0
exogenous: [0]
reward: -next(3 * obs[4] + obs[5]) / 100

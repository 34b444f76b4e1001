# @package _global_
defaults:
  - override /env: halfcheetah-medium-local
  - override /hydra/launcher: joblib

env: {observe: positions}
train: {steps: 15000, threads: 1}
eval: {every: 2500, episodes: 10}
device: cpu

hydra:
  sweeper:
    params:
      algo: bc,cql,iql,td3_bc
      seed: 0,1,2

# @package _global_
# Optuna tunes CQL: rrl train -m sweep=search env=pendulum-mixed
# With no simulator: rrl train -m sweep=search env.dataset=logs.csv eval.method=fqe
defaults:
  - override /hydra/sweeper: optuna
  - override /hydra/launcher: joblib

hydra:
  sweeper:
    n_trials: 20
    n_jobs: 2 # trials that are chosen together and run in parallel
    params:
      algo.penalty_weight: tag(log, interval(0.01, 10.0))
      algo.critic_lr: tag(log, interval(1e-4, 3e-3))

# @package _global_
# Five seeds of three public sets, one GPU per job: rrl train -m sweep=slurm hydra.launcher.partition=NAME
defaults:
  - override /hydra/launcher: submitit_slurm

device: cuda

hydra:
  launcher:
    gpus_per_node: 1
    cpus_per_task: 4
    mem_gb: 16
    timeout_min: 240
  sweeper:
    params:
      env: halfcheetah-medium,hopper-medium,walker2d-medium
      seed: range(5)

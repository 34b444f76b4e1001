# @package _global_
defaults: [models, _self_]

env: {observe: null}

hydra:
  sweeper:
    params:
      model: mlp

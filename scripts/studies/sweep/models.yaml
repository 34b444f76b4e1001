# @package _global_
defaults: [pendulum, _self_]

hydra:
  sweeper:
    params:
      algo: td3_bc
      model: lstm,gru,mingru,transformer,mlp,two_frames
      env.dataset: rrl/pendulum/mixed-v0

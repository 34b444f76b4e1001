# @package _global_
env: {corrupt: {noise: 0.2}}

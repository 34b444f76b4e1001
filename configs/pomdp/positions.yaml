# @package _global_
env: {observe: positions}

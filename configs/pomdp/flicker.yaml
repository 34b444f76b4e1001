# @package _global_
env: {corrupt: {flicker: 0.2}}

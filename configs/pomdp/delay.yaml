# @package _global_
env: {corrupt: {delay: 2}}

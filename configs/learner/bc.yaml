# @package _global_
defaults: [override /algo: bc]

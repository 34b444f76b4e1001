# No memory, but each frame comes with its change from the last.
defaults: [mlp, _self_]
differences: true

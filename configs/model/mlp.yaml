# No memory: the baseline that shows what memory adds. It is told nothing of the step before.
name: mlp
differences: false
previous_action: false

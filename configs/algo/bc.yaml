# Behaviour cloning, which needs no rewards; see docs/bc.md. A null marked "auto" is chosen from the data.
name: bc
actor_lr: null # auto
memory_lr_scale: null # auto: the memory's rate, as a share of the head's
gamma: 0.99 # only eval.method=fqe uses it

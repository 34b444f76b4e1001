# Soft actor-critic, for continuous actions; see docs/sac.md. A null marked "auto" is chosen for the task.
name: sac
gamma: 0.99
tau: null # auto: share of the way that the target network moves in an update
actor_lr: null # auto
critic_lr: null # auto
memory_lr_scale: null # auto: the memories' rate, as a share of the heads'
standardize_rewards: true # take the task's units out of the rewards
reward_scale: 0.3 # and then multiply them by this
n_step: null # auto: rewards summed before bootstrapping; at most train.seq_len
td_lambda: null # if set, the λ-return over those steps

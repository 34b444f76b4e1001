# Double DQN, for discrete actions; see docs/dqn.md. A null marked "auto" is chosen for the task.
name: dqn
gamma: 0.98 # nearer 1, the gaps between actions drown in the noise of Q
tau: null # auto: share of the way that the target network moves in an update
critic_lr: null # auto
memory_lr_scale: null # auto: the memory's rate, as a share of the head's
standardize_rewards: true # take the task's units out of the rewards
reward_scale: 0.3 # and then multiply them by this
n_step: null # auto: rewards summed before bootstrapping; at most train.seq_len
td_lambda: null # if set, the λ-return over those steps

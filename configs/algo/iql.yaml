# Implicit Q-learning, for continuous actions; see docs/iql.md. A null marked "auto" is chosen from the data.
name: iql
gamma: 0.99
tau: null # auto: share of the way that the target network moves in an update
actor_lr: null # auto
critic_lr: null # auto
memory_lr_scale: null # auto: the memories' rate, as a share of the heads'
standardize_rewards: true # take the data's units out of the rewards
reward_scale: 0.3 # and then multiply them by this
expectile: 0.8 # 0.5 values the behaviour, and nearer 1 its best actions
beta: 3.0 # how much more a better action is copied; 0 is plain cloning
standardize_advantages: true # beta is then for each standard deviation, and less as far as the data's actions are predictable

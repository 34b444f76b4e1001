# Conservative Q-learning; see docs/cql.md. A null marked "auto" is chosen from the data.
name: cql
gamma: 0.99
tau: null # auto: share of the way that the target network moves in an update
critic_lr: null # auto
memory_lr_scale: null # auto: the memories' rate, as a share of the heads'
standardize_rewards: true # take the data's units out of the rewards
reward_scale: 0.3 # and then multiply them by this
penalty_weight: null # auto
lagrange_threshold: null # if set, a learned factor on the weight steers the penalty to this value

# For continuous actions only
actor_lr: null # auto
penalty: sampled # exact (as published), or sampled (the same gradient on average, for less work)
num_repeat_actions: 10 # candidates from each of the three proposals
imitation: null # auto: weight of the self-scaling imitation term; 0 gives the published actor loss
average_policy: true # save the actor with its weights averaged over the last tenth of the updates

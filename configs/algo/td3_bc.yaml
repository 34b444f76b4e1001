# TD3+BC with ReBRAC's changes, for continuous actions; see docs/td3_bc.md. A null marked "auto" is chosen from the data.
name: td3_bc
gamma: 0.99
tau: null # auto: share of the way that the target network moves in an update
actor_lr: null # auto
critic_lr: null # auto
memory_lr_scale: null # auto: the memories' rate, as a share of the heads'
standardize_rewards: true # take the data's units out of the rewards
reward_scale: 0.3 # and then multiply them by this
imitation: null # auto: weight of the self-scaling imitation term
alpha: null # if set, the published fixed balance of Q and imitation takes that term's place
target_penalty: 0.05 # in the TD target, for the squared distance of the next action from the behaviour's

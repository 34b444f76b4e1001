name: optuna
best_params:
  algo.actor_lr: 0.0012520653814999472
best_value: -45.84983588724819

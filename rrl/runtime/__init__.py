"""The training loop, rollouts and the run folder."""

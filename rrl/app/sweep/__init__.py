"""`rrl train -m`: the Hydra sweeper picks the jobs, the launcher places them, and each runs in its own process."""

"""`rrl train -m`: a sweeper picks the jobs, a launcher places them, and each job runs in its own process."""

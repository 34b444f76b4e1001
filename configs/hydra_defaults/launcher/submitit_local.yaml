# One year: a job on this machine should not be stopped by the default limit of an hour.
timeout_min: 525600

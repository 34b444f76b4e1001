# A job resumes from its checkpoint, so one that reaches its time limit is requeued too.
max_num_timeout: 100

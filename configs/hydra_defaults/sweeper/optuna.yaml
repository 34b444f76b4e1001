direction: maximize
study_name: rrl
sampler:
  seed: 0 # a search that is run again chooses the same trials, so their finished jobs are skipped

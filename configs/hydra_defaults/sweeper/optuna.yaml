direction: maximize
study_name: rrl
sampler:
  seed: 0 # a search that is run again picks the same trials, and finds their jobs done

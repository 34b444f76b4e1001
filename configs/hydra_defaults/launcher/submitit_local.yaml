# Jobs wait for a free core after they have started, so an hour's limit would not do.
timeout_min: 525600

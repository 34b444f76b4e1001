"""One file for each algorithm. It holds the config, defaults, advice, networks and update, and registers them."""

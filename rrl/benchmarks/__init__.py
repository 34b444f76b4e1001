"""Generated plants and behaviour policies on which rrl is tested. Simulators with a registered id are in `envs/`."""

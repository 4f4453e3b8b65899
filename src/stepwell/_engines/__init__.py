"""What resets and steps a block of envs. An engine knows nothing of processes."""

"""`Envs`, and the pools and views that implement it on top of the driver."""

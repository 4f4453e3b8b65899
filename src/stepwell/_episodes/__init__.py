"""Whole episodes and fixed-length rollouts, played on any `Envs`."""

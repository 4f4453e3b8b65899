"""Gymnasium's MuJoCo tasks, on MuJoCo's own batch stepping."""

"""Atari games, preprocessed."""

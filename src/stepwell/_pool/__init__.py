"""The pool: who may ask what of which env, and what happens when an env fails."""

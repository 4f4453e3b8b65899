"""Several learners in one world: `MultiAgentPool`, its seats, and the barrier between them."""

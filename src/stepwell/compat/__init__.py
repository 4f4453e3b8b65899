"""stepwell behind other libraries' interfaces. Each module imports its own host, and no other."""

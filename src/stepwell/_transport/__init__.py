"""How values travel between the caller and its workers."""

"""Windows. A job object takes the place of the warden, and sockets that of pipes."""

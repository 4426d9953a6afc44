"""The event loop, and each job's life cycle. It reaches resources only through their registry."""

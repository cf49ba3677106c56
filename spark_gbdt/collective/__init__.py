"""How the workers of one fit combine their numbers."""

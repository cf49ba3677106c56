"""Chooses the rounds, the rate and the kind of trees of a fit without `max_iter`, by trials on held-out rows."""

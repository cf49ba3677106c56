"""The boosting loop, objectives and growth policies, written once for every back end."""

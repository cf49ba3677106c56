"""A fit with `quality="best"`: searches for the members of a bag, which are differing fits that do well together."""

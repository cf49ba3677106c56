"""Derived features that are computed from a row's own values: arithmetic, the calendar, and a category's references."""

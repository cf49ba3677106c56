"""Compares the test loss and the time of several libraries on real tables, each with nothing set."""

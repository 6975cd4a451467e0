"""Holds an export to its module, by running both on the example."""

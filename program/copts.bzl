"""Compiler options for all of program/."""

# The planner lowers and simulates many candidates, so calls within a file should be inlined.
COPTS = ["-fno-semantic-interposition"]

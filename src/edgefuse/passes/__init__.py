"""Passes: functions from a graph of the IR to an equivalent one that is cheaper to run."""

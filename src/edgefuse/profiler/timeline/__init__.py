"""The whole of a profiled run: exact boundaries cut it into stretches, and samples of the stack divide those."""

"""The profiler: it records a program's ops, sets them against the machine's roofline, and gives advice."""

"""Fixed plans over several workers. `cut.py` makes the shares, and `worker.py` runs one."""

"""Measures links and workers, checks their work, and logs their faults. `membership/` decides what to do about them."""

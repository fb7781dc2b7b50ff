"""The autotuner: the schedules worth trying, the race that times them, and the winners stored on disk."""

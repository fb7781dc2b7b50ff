"""The schedule space, the race between schedules, and stored choices."""

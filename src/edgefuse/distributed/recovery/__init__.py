"""When a job saves a checkpoint, and whether it may resume from one."""

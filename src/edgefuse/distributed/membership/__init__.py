"""Who is in the job: how the workers agree on that after a fault, and how one that fell behind catches up."""

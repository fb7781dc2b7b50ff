"""The hardware probe, and the profile that it stores."""

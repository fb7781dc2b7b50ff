"""Edge expressions, their derivatives, and their FLOP and byte counts."""

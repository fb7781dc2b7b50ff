"""Workers, the links between them, and the collectives that run on those links."""

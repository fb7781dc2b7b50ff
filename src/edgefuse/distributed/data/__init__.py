"""A graph cut into pieces, in memory or in a folder, and the part of it that one worker holds."""

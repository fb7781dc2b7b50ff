"""What limits a program, and what to change."""

"""Watches a program: which ops ran, where, for how long, and with how much work."""

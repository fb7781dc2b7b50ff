"""Graphs and their memory layouts, the cache that recognises them by content, and algorithms on their structure."""

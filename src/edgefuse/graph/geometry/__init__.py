"""Graphs from point clouds: nearest neighbours, neighbours within a radius, and farthest point sampling."""

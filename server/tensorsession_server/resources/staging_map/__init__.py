"""Staging maps: items by key, between producers and consumers."""

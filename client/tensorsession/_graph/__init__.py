"""Expressions, and how they become a session's nodes."""

"""Tenants, their sessions, and the replies kept for retries."""

"""Carries calls to a server: the links, and the connection that outlives them."""

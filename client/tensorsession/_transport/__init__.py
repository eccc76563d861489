"""Carries calls to a server: the links, the connections that outlive them, and the drivers of operations."""

"""The one path of a call, from a decoded request to its handler."""

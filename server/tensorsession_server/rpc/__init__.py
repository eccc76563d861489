"""The doors. Each decodes a request, calls the same session method, and encodes the result."""

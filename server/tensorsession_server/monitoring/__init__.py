"""The status page, metrics and listings."""

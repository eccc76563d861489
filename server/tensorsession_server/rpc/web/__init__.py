"""The HTTP port: metrics, a health check and the status page. Imported only if it is asked for."""

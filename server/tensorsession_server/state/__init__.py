"""What the server holds. One event loop owns all of it, so nothing here locks, and no change awaits half way."""

"""What the server holds for its clients. Each change is synchronous, and a blocked operation is a waiter."""

"""The systems that are compared. Each runs for real, in processes of its own, as its documentation advises."""

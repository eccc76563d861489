"""What a tensor costs, and the ledger that counts it."""

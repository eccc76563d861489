"""All that the client and the server share: the method table, the messages and their encodings."""

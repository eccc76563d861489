"""The generated messages and stubs of the `tensorsession.v1` protocol."""

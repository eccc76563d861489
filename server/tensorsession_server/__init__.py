"""The tensorsession server. Nothing here is public: use the `tensorsession` command and the protocol."""

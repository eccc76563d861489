"""What client and server share of the protocol: the table of calls, payload transfers and the lane's framing."""

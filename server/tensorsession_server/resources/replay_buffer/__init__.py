"""Replay buffers: `pages` hold the items, `choices` draws them, and `pace` limits the rates."""

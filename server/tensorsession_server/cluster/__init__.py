"""Several servers as shards of one cluster: how each passes calls on, and how Ray runs them."""

"""Neural-network layers and their gradients."""

"""Forms of the layers that are faster on one platform, and their place in a user's model."""

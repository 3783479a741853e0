"""The host's side of a round: every random draw, and which lane takes which client."""

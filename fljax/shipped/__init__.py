"""Results that come with fljax, and placing a further rule among them."""

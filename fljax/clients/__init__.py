"""What honest clients do: who takes part in a round, how they train, and what they send."""

from fljax.clients import compression as compression

"""The attention rule, which is fitted before it is used."""

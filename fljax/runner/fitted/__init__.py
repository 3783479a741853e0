"""What a study does for rules that are fitted before they are used."""

"""What to run: from a study file, through its matrix, to validated cells."""

"""What a run stores, and how it is read back: the folder, its columns, provenance and `Results`."""

"""What is particular to images: pixels, files, folders, augmentation, and the built-in datasets' own formats."""

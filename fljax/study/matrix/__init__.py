"""From a study's matrix to the settings and the labels of each cell."""

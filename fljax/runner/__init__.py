"""How a study runs: groups of cells on the devices, attempts, progress, Ray and replays."""

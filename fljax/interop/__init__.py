"""Results from and for other tools: RobustFL-Bench's run folders, exported CSV files and TensorBoard."""

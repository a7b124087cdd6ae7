"""What is kept beside the turns. Each module both reads and writes its own tables."""

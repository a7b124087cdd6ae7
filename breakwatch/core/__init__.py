"""What every other package shares: the exchange, the verdict, causes, settings and the guard. Standard library only."""

"""What the tests share. None of it uses breakwatch to work out what a provider would answer."""

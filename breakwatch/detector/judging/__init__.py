"""What a turn could have read, what it did read, and what explains the gap."""

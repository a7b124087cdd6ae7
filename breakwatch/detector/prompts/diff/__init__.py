"""What changed between two prompts: which section, in what way, and how early in the cache."""

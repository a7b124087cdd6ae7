"""Each module measures what one kind of earlier request offers a turn. No code after them asks which kind it was."""

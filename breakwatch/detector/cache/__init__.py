"""The engine. `simulate` bills prompts, `edits` change them, and `judge` and `plan` do nothing but combine the two."""

"""What is stored: the tables, the encodings inside them, and the steps from one format to the next."""

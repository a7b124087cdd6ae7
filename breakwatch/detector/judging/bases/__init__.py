"""Each module measures what one kind of earlier request offers a turn, as a `Basis`. None of them names a cause."""

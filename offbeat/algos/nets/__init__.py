"""The networks that algorithms are made of."""

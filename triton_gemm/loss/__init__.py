"""`tg.linear_cross_entropy`: the loss of a last layer, a chunk of tokens at a time."""

"""How an operand's values are stored: their bits, and the scales that decode them."""

"""What follows the product."""

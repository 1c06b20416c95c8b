"""Training sets, and the preprocessing state that a model stores from them."""

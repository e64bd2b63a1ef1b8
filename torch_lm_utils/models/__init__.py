"""What a model is: its config, its weights, its family, and the checkpoint that holds them."""

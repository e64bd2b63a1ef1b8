"""Training an adapter: new factors, differentiable scores, examples as ids, and the loop over them."""

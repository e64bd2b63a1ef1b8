"""The decoder: config, rotary table, mask, weights, KV cache, layer, chunk and export."""

"""A model as fixed-shape programs: tracing them, writing them for a device's runtime, and running them."""

"""The decoder in torch. Read `forward.py` first, and then the blocks that it calls.

These definitions are the fallback, the GPU path, the exported graph and the C++ kernels' oracle. `backends/`
runs them, or their twins in C++, over a sequence's `State`.
"""

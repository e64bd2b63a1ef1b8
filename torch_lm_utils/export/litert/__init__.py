"""A `.tflite` model for LiteRT-LM.

`model.py` traces the whole decoder, `lowering.py` turns its ATen operators into the `nodes.py` of LiteRT's,
and `flatbuffer.py` writes those.
"""

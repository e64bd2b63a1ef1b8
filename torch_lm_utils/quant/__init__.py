"""The quantised matrix formats, and the quantiser."""

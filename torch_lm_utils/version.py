"""The one place that states the version. The build copies it into the package's metadata."""

__version__ = "0.1.0"

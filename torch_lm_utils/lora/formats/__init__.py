"""One file for each format. A reader gives a `RawAdapter`, and a writer takes updates by module path."""

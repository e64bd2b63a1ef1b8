"""What depends on the operating system: mappings, locks, and writes that are all or nothing."""

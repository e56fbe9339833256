"""The clustering engine: arrays in, a partition out. It depends on no database or command line."""

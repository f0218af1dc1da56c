"""Compare shipped files, each in the engine that it is meant for."""

"""A run of the command line: the stages' runner, with scoring, saving, logging and the export around it."""

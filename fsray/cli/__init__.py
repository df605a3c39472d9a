"""The command line. Heavy modules load inside the commands, so that help is prompt."""

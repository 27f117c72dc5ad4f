"""The typed options shared by the command line, the YAML config file and the Makefile."""

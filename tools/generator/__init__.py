"""The parts of tools/generate.py: a model of the op table, and a writer for each language."""

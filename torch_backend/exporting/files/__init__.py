"""The files that every export contains. In model.h and example.c, the export's name replaces the prefix `model`."""

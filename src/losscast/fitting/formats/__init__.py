"""One module for each file format. Each returns a table of cells, in the order of the file."""

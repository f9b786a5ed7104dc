"""One transformer for all libraries: their weights and results, with less arithmetic and less memory traffic."""

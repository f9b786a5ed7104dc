"""The command line, process launching and SLURM."""

"""This process: its rank, device, precision, watchdog and logs."""

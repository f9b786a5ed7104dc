"""What a compiled step asks of an H100, beside open_clip's: counted without a card, and timed where there is one."""

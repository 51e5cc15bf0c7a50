"""What values and ops cost."""

"""What each value of a program costs to keep, and each op to run."""

"""Running a compiled step, and updating its parameters."""

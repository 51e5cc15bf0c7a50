"""What each device holds during a step, and plans that keep it within a budget."""

"""What each microbatch computes, so that together they give the whole batch's loss and metrics."""

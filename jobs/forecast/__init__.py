"""What `plan` tells: sizes, what would be rebuilt, the time, and the fit on a GPU."""

"""Running a fit's loop: checkpoints, and the ranks of a job."""

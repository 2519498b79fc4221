"""From graded groups to new weights: packing, gradients, the optimizer and the critic."""

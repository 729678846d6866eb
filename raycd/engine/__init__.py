"""The plan, the survey, the block function and its three runners."""

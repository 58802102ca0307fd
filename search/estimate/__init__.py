"""What a plan costs: the time and memory of its actions, and of their schedule."""

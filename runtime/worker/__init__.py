"""What a rank does when the master tells it to."""

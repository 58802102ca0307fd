"""What the hardware does: profiles, measured or derived from a datasheet."""

"""The doctor's tests of a site."""

"""What callers pass in, as checked rows. No other part of the package validates data."""

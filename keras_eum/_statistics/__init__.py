"""What some rows say about new ones: intervals, and the report."""

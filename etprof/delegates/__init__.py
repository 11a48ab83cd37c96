"""What each delegate's blob and events mean."""

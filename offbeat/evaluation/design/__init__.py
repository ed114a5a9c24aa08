"""What a log can speak for: its horizon, its independent units and its range of rewards."""

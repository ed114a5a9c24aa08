"""From estimates and checks to answers."""

"""What a policy does, in a form that people can read."""

"""How the learners of a group find each other and average their gradients."""

"""Trained policies: acting, saving and loading."""

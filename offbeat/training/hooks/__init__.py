"""The callbacks that offbeat brings with it."""

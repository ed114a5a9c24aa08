"""Tests of the assumptions behind a verdict. Each is a function that returns a `Check`."""

"""Each part's `inject` yields records of `faults`, and of whether anything `hung` or was `lost`."""

"""From a stream, or any iterable, to a batch of tensors."""

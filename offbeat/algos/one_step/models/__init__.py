"""What a one-step policy acts with. It needs torch alone, and can be exported."""

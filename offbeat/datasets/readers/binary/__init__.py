"""Parquet, Arrow, NPZ and HDF5."""

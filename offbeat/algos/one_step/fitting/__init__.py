"""How the one-step models are fitted. LightGBM and SciPy are imported only when used."""

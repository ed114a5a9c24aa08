"""`--algo auto`: from a log's traits to a portfolio, and from its trials to one job."""

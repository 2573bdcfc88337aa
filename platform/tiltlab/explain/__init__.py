"""Forecasts a drift, and finds the preferences behind one. It knows models and rows, and no store."""

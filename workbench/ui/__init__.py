"""Plots, panels and cell magics."""

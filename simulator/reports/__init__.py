"""Showing splits and results to people: tables, figures and pages."""

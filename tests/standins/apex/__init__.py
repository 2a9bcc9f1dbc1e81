"""A stand-in for Ascend's fork of Apex, which holds its callers to the documented signatures and order of calls."""

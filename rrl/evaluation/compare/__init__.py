"""Is a policy better than the logged controller? docs/compare.md gives the method."""

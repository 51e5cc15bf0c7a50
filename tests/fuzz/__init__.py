"""Seeded random programs, run through remat and compared with the plain function. See `make fuzz`."""

"""Cost rules, one family of ops to a module."""

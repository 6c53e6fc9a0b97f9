"""Navigation policies behind one interface, and SDB, which wraps any of them."""

"""The Python interface. `habitat_sdb` exports its names, and the commands are thin layers over it."""

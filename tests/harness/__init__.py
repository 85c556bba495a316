"""What the tests of the whole program share. It needs only the standard library."""

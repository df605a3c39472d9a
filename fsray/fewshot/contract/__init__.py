"""The promises that every step keeps, tried through its real stages at toy size."""

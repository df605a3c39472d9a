"""What a step of each kind is: the classes that built-in steps and users' steps derive from."""

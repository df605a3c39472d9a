"""A method is a training, an adaptation and a head. No code but a step's own asks for its name."""

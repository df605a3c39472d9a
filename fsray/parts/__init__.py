"""A user's code: its digest, the copies of it that stages run, and the files that it reads."""

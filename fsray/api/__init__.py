"""What `fsray` exports: studies, and the evaluation of one backbone."""

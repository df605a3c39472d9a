"""Labels for new images, from a head that is fitted on all of a user's labelled ones."""

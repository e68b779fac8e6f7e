"""Plans a train step that we do not own, by choosing the segments of its loss function."""

"""The candidates that split a step of the user's into loops over pieces of an axis."""

"""What a cell's gradient is checked against: one reference for each kind of model."""

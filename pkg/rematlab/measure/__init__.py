"""What takes a real device to know: gradients, memory and time."""

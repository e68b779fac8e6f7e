"""All that is known of a step without running it: from its jaxpr, the compiler or an estimate."""

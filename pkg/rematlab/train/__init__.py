"""The train state and the sharded step."""

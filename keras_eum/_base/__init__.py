"""What every other folder stands on: arguments, backends, operations and assertions."""

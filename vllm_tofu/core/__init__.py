"""The queue in the engine core: who is encoded when."""

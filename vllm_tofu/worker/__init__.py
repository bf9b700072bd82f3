"""The work on the device: select, encode, reduce."""

"""What the commands share: reading requests, sending them, and scoring the replies."""

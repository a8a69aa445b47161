"""Finding, reading and scaling the user's images, volumes and sounds."""

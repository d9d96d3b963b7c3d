"""Messages of the stepwell.v1 protocol. scripts/generate-python writes the other files here."""

"""What processes agree on: messages, settings, fingerprints and block hashes."""

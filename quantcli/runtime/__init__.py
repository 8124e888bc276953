"""Running models: sessions, taps, seeding and made-up inputs."""

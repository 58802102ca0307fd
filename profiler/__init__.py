"""Times the runtime's own layers and collectives."""

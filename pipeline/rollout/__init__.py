"""Takes bundles to a fleet: over SSH in gated waves, or as Kubernetes manifests."""

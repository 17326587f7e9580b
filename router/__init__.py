"""The gRPC and HTTP fronts, tokenizing, placement, and all that a client has seen of a request."""

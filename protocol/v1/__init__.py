"""The public gRPC APIs. The `_pb2` modules are generated from the `.proto` files."""

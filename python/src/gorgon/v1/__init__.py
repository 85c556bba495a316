"""The stubs `gorgon_pb2` and `gorgon_pb2_grpc`, which the build generates from proto/."""

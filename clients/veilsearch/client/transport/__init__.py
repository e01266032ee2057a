"""All the client's traffic: one driver, over gRPC or into a folder."""

"""The passes over Dynamo's graph, where DTensors and their layouts are still visible."""

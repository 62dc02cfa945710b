"""Gets data-dependent operations into Dynamo's graph with eager's meaning."""

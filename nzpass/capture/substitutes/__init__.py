"""Functions that go into Dynamo's graph in place of calls that torch traces wrongly."""

"""Follows the calls that Dynamo traces. `table` says what is done with each."""

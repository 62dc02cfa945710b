"""The one place that touches torch's private names and knows how its versions differ."""

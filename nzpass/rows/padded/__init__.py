"""What the masked and the packed layout share: both keep room for every row."""

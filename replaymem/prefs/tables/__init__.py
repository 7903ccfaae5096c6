"""Tables of votes, as people and other tools write them."""
